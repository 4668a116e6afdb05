"""Which of a step's padded or packed rows belong to which sequence, and where they stand in it."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._caches import routes
from jaxops._caches.bookkeeping import Cache, shorten
from jaxops._caches.state import CacheState
from jaxops._core.jax_internals import checked
from jaxops._core.ragged import find_runs, starts_of
from jaxops._dispatch import checks
from jaxops._ops.attention.tree import depths_of
from jaxops._ops.masks import as_key_range
from jaxops._ops.sparse import sparse_checks
from jaxops._parallel.sharding import gathered, is_concrete, sharded_like


def describe(cache: CacheState, name: str, rows: ArrayLike, counts_name: str) -> dict[str, Array]:
    """The argument that tells an operator which of `rows` belong to which sequence."""
    shape = checks.as_array(name, rows).shape
    packed = len(shape) == 3
    if not packed and (len(shape) != 4 or shape[0] != cache.sequences):
        expected = f"[{cache.sequences}, T, heads, D], or packed [tokens, heads, D]"
        raise ValueError(f"{name} has shape {shape}; expected {expected}")
    # Under `jit`, only `checkify` can report this.
    if is_concrete(cache._granted) and (longest := max(cache._granted.tolist())):
        room, needed = (shape[0], sum(cache._requested.tolist())) if packed else (shape[1], longest)
        if room < needed:
            raise ValueError(f"{name} has room for {room} rows, but extend announced {needed}")
    if packed:
        return {"q_offsets": jnp.pad(jnp.cumsum(gathered(cache._requested)), (1, 0))}
    return {counts_name: cache._granted}


def positions(cache: CacheState, shape: tuple[int, ...], tree_mask: ArrayLike | None) -> Array:
    if not isinstance(shape, tuple) or not shape or shape[:-1] not in ((), (cache.sequences,)):
        raise ValueError(f"shape is {shape!r}; expected ({cache.sequences}, T), or (tokens,) for packed rows")
    rows = checks.as_static_int("shape", shape[-1], 0)
    depths = None if tree_mask is None else _depths(cache, tree_mask, shape)
    first = cache.lengths - cache._granted
    granted = cache._granted
    if len(shape) == 2:
        index = jnp.arange(rows, dtype=jnp.int32)[None]
        return jnp.where(index < granted[:, None], first[:, None] + (index if depths is None else depths), -1)
    first, granted, requested, depths = gathered((first, granted, cache._requested, depths))
    sequence, index, live = find_runs(starts_of(requested), granted, rows)
    return jnp.where(live, first[sequence] + (index if depths is None else depths[sequence, index]), -1)


def within_step(
    cache: CacheState, layer: Any, q: ArrayLike, indices: ArrayLike, options: dict[str, Any]
) -> tuple[Array, dict[str, Any]]:
    """`paged_sparse_attention`'s indices and options, so that spare rows see nothing and a window holds."""
    rows = describe(cache, "q", q, "q_lengths")
    queries = checks.as_array("q", q)
    given = options.get("block_size", 1)
    slots, block_size = sparse_checks.as_lists(indices, given, queries, cache.keys.heads)
    tree_mask = options.get("tree_mask")
    if block_size > 1 or "q_offsets" in rows or tree_mask is not None or options.get("causal") is not None:
        options = options | rows
    places = positions(cache, queries.shape[:-2], None)
    per_slot = range(places.ndim, slots.ndim)
    slots = jnp.where(lax.expand_dims(places, per_slot) >= 0, slots, -1)
    if not cache.windows:
        return slots, options
    masks = within_layer(cache, layer, places.shape, tree_mask)
    first, last = masks.pop("key_range")
    if block_size == 1:
        return jnp.where(slots >= lax.expand_dims(first, per_slot), slots, -1), options | masks
    # A window may start inside a block.
    start, end = as_key_range(options.get("key_range"), places.shape) or (first, last)
    return slots, options | masks | {"key_range": (jnp.maximum(start, first), end)}


def within_layer(cache: CacheState, layer: Any, shape: tuple[int, ...], tree_mask: Any) -> dict[str, Any]:
    """The `tree_mask`, and with window layers a `key_range`, that keep rows of this `shape` in their window.

    A draft stands at its depth, not where it is stored. So the window takes the step's rows out of the tree,
    and the range holds them all.
    """
    if not cache.windows:
        return {"tree_mask": tree_mask}
    first = routes.first_seen(cache, layer, positions(cache, shape, tree_mask))
    if tree_mask is not None:
        tree = checks.as_array("tree_mask", tree_mask)
        places = positions(cache, tree.shape[:2], tree)
        tree_mask = tree & (places[:, None] >= routes.first_seen(cache, layer, places)[..., None])
        step_start = positions(cache, shape, jnp.zeros_like(tree))  # Each row is then at depth 0.
        first = jnp.minimum(first, step_start)
    return {"tree_mask": tree_mask, "key_range": (first, cache.max_len)}


def _depths(cache: CacheState, tree_mask: Any, shape: tuple[int, ...]) -> Array:
    mask = checks.as_array("tree_mask", tree_mask)
    size = shape[-1] if len(shape) == 2 or not mask.ndim else mask.shape[-1]
    if mask.dtype != bool or mask.shape != (cache.sequences, size, size):
        expected = f"bool [B, T, T], here [{cache.sequences}, {size}, {size}]"
        raise ValueError(f"tree_mask is {mask.dtype}{list(mask.shape)}; expected {expected}")
    return depths_of(mask, cache._granted)


def drop_tokens_without_rows(cache: Cache, written: dict[str, ArrayLike]) -> Cache:
    """Takes the step's tokens for which the `written` arrays have no rows off the lengths."""
    if is_concrete(cache._granted):  # Then `describe` has found enough.
        return cache
    granted = cache._granted
    for name, rows in written.items():
        shape = checks.as_array(name, rows).shape
        room: Array | int = shape[1]
        if len(shape) == 3:
            room = sharded_like(jnp.maximum(shape[0] - starts_of(gathered(cache._requested)), 0), granted)
        granted = checked(granted, granted <= room, f"{name} has fewer rows than extend announced")
        granted = jnp.minimum(granted, room)
    dropped = cache._granted - granted
    return dataclasses.replace(shorten(cache, dropped > 0, cache.lengths - dropped), _granted=granted)
