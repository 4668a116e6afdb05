"""Which of a step's padded or packed rows belong to which sequence, and where they stand in it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._caches import routes
from jaxops._caches.requirements import Requirements, jit_with_requirements
from jaxops._caches.state import CacheState
from jaxops._core.ragged import find_runs
from jaxops._dispatch import checks
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.tree import depths_of
from jaxops._ops.masks import as_key_range
from jaxops._parallel.sharding import gathered, mesh_of, sharded_like


def describe(cache: CacheState, name: str, rows: ArrayLike, counts_name: str) -> dict[str, Array]:
    """The argument that tells an operator which of `rows` belong to which sequence."""
    shape = _shape_of_rows(cache, name, rows)
    if len(shape) == 1:
        return {"q_offsets": jnp.minimum(_offsets(cache, shape[0]), shape[0])}
    return {counts_name: cache._granted}


def positions(cache: CacheState, shape: tuple[int, ...], tree_mask: ArrayLike | None) -> Array:
    if not isinstance(shape, tuple) or not shape or shape[:-1] not in ((), (cache.sequences,)):
        raise ValueError(f"shape is {shape!r}; expected ({cache.sequences}, T), or (tokens,) for packed rows")
    rows = checks.as_static_int("shape", shape[-1], 0)
    depths = None if tree_mask is None else _depths(cache, tree_mask, shape)
    first = cache._first
    counts = cache._pending
    if len(shape) == 2:
        index = jnp.arange(rows, dtype=jnp.int32)[None]
        return jnp.where(index < counts[:, None], first[:, None] + (index if depths is None else depths), -1)
    if depths is not None:
        counts = jnp.where(_find_unserved(cache, None, shapes=(("tree_mask", depths.shape),)), 0, counts)
    first, counts, depths = gathered((first, counts, depths))
    sequence, index, live = find_runs(_offsets(cache, rows)[:-1], counts, rows)
    return jnp.where(live, first[sequence] + (index if depths is None else depths[sequence, index]), -1)


def find_unserved(
    cache: CacheState, layer: Any, arrays: dict[str, ArrayLike], tree_mask: ArrayLike | None = None
) -> Array:
    """`[B]`: this step's sequences that lack a row in one of `arrays` or in the tree; all, for a wrong layer.

    An eager call raises if there is one.
    """
    shapes = {name: _shape_of_rows(cache, name, rows) for name, rows in arrays.items()}
    tree_shape = () if tree_mask is None else checks.as_given("tree_mask", tree_mask).shape
    if len(tree_shape) == 3 and all(len(shape) == 1 for shape in shapes.values()):  # Else its T is theirs.
        shapes["tree_mask"] = tree_shape[:2]
    return _find_unserved(cache, None if routes.is_known(cache, layer) else layer, shapes=(*shapes.items(),))


@jit_with_requirements
def _find_unserved(
    requirements: Requirements,
    cache: CacheState,
    layer: Array | None,
    *,
    shapes: tuple[tuple[str, tuple[int, ...]], ...],
) -> Array:
    counts = cache._pending
    # The operators report a wrong layer to `checkify`.
    ok = jnp.bool_(True) if layer is None else (layer >= 0) & (layer < cache.layers)
    for name, shape in shapes:
        room = shape[-1]
        needed = counts if len(shape) == 2 else sharded_like(_offsets(cache, room)[1:], counts)
        message = f"{name} has room for {room} rows, but extend announced more"
        ok &= requirements.require((counts == 0) | (needed <= room), message, counts=cache._requested)
    return (counts > 0) & ~ok


def find_failed_rows(cache: CacheState, layer: Any, q: ArrayLike, tree_mask: ArrayLike | None) -> Array:
    """The rows of `q` whose sequence has failed or is unserved: `[B]` if they are padded, or `[tokens]`."""
    unserved = find_unserved(cache, layer, {"q": q}, tree_mask)
    return _rows_of_failed(cache, unserved, _shape_of_rows(cache, "q", q))


@functools.partial(jax.jit, static_argnums=2)
def _rows_of_failed(cache: CacheState, unserved: Array, shape: tuple[int, ...]) -> Array:
    with mesh_of(cache):
        failed = cache.failed | unserved
        if len(shape) == 2:
            return failed
        offsets = _offsets(cache, shape[0])
        sequence, _, is_owned = find_runs(offsets[:-1], jnp.diff(offsets), shape[0])
        return is_owned & gathered(failed)[sequence]


def within_step(
    cache: CacheState, layer: Any, q: ArrayLike, indices: ArrayLike, options: dict[str, Any]
) -> tuple[Array, dict[str, Any]]:
    """`paged_sparse_attention`'s indices and options, so that spare rows see nothing and a window holds."""
    rows = describe(cache, "q", q, "q_lengths")
    queries = checks.as_array("q", q)
    given = options.get("block_size", 1)
    slots, block_size = attention_checks.as_lists(indices, given, queries, cache.keys.heads)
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


def _shape_of_rows(cache: CacheState, name: str, rows: ArrayLike) -> tuple[int, ...]:
    """`(B, T)`, or `(tokens,)` if the rows are packed."""
    shape = checks.as_array(name, rows).shape
    if len(shape) != 3 and (len(shape) != 4 or shape[0] != cache.sequences):
        expected = f"[{cache.sequences}, T, heads, D], or packed [tokens, heads, D]"
        raise ValueError(f"{name} has shape {shape}; expected {expected}")
    return shape[:-2]


def _offsets(cache: CacheState, tokens: int) -> Array:
    """`[B + 1]`: where each sequence's packed rows start, and their end, exact as far as `tokens`."""
    # A count that was refused may be of any size, and their sum must not wrap around.
    return jnp.pad(jnp.cumsum(jnp.minimum(gathered(cache._requested), tokens + 1)), (1, 0))
