"""Checks the operators' masks, refuses those that are in doubt, and turns them into ranges of keys."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.jax_internals import checked
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete

_INT32_MAX = 2**31 - 1
_UNSEEN_KEYS = (
    "with compression, query t stands at position t by default, which leaves keys that no query can see; "
    "pass q_positions to say where the queries stand, as a decode step or a later chunk must"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masks:
    """A call's masks, with their shapes checked. Each array broadcasts to `[B]` or `[B, T]`."""

    q_lengths: Array | None
    k_lengths: Array | None
    key_range: tuple[Array, Array] | None
    q_positions: Array | None
    causal: bool = dataclasses.field(metadata={"static": True})
    compression: int = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        """The keys `[start, end)` that each query sees, or `[0, 0)`. Both are int32 `[B, T]`."""
        q_lengths = clamp_lengths("q_lengths", self.q_lengths, q)
        k_lengths = clamp_lengths("k_lengths", self.k_lengths, k)
        if self.q_positions is None and self.compression == 1 and self.window is None:
            return visible_keys(q.shape[1], q_lengths, k_lengths, self.causal, self.key_range)

        positions = self._positions(q.shape[1], q_lengths, k_lengths)
        start = jnp.zeros_like(positions)
        end = jnp.where(positions >= 0, _INT32_MAX, 0)
        if self.causal:
            end = self._whole_groups(positions)
        if self.window is not None:
            start = self._whole_groups(jnp.maximum(positions, -1) - self.window)
        if self.key_range is not None:
            start, end = jnp.maximum(start, self.key_range[0]), jnp.minimum(end, self.key_range[1])
        return visible_keys(q.shape[1], q_lengths, k_lengths, False, (start, end))

    def _positions(self, queries: int, q_lengths: Array, k_lengths: Array) -> Array:
        if self.q_positions is not None:
            return self.q_positions
        query = jnp.arange(queries, dtype=jnp.int32)[None]
        if not self.causal:
            return query
        if self.compression == 1:
            return query + (k_lengths - q_lengths)[:, None]
        return checked(query, ~_leaves_keys_unseen(q_lengths, k_lengths, self.compression), _UNSEEN_KEYS)

    def _whole_groups(self, position: Array) -> Array:
        """How many keys stand only for tokens up to `position`."""
        return (jnp.clip(position, -1, _INT32_MAX - 1) + 1) // self.compression


def as_masks(
    q: Array,
    k: Array,
    *,
    causal: Any,
    q_lengths: Any,
    k_lengths: Any,
    key_range: Any,
    q_positions: Any = None,
    compression: Any = 1,
    window: Any = None,
) -> Masks:
    """Checks the mask arguments of a call with the queries `[B, T, ...]` and the keys `[B, S, ...]`."""
    causal = checks.as_flag("causal", causal)
    masks = Masks(
        as_lengths("q_lengths", q_lengths, len(q)),
        as_lengths("k_lengths", k_lengths, len(q)),
        as_key_range(key_range, q.shape[:2]),
        None if q_positions is None else _as_per_query("q_positions", q_positions, q.shape[:2]),
        causal,
        min(checks.as_static_int("compression", compression, 1), _INT32_MAX),
        as_window(window, causal),
    )
    if causal and q_positions is None:
        _check_default_positions(masks, q.shape[1], k.shape[1])
    return masks


def _check_default_positions(masks: Masks, queries: int, keys: int) -> None:
    """Raises if a causal call's queries could as well stand elsewhere than the defaults put them.

    One length alone would shift a right-padded batch against its keys. It is clear only for one query, and
    for a step that ends at `k_lengths` in a longer buffer of keys.
    """
    has_q_lengths, has_k_lengths = masks.q_lengths is not None, masks.k_lengths is not None
    shifts_by_k_lengths = masks.compression == 1 and queries >= keys
    if queries > 1 and has_q_lengths != has_k_lengths and (has_q_lengths or shifts_by_k_lengths):
        given, missing = ("q_lengths", "k_lengths") if has_q_lengths else ("k_lengths", "q_lengths")
        raise ValueError(
            f"{given} was given without {missing} in a causal call, which leaves in doubt where the queries "
            "stand; pass both, as a right-padded batch needs, or pass q_positions"
        )
    if masks.compression > 1:
        lengths = (masks.q_lengths, masks.k_lengths)
        are_known = all(x is None or is_concrete(x) for x in lengths)  # Otherwise `checkify` reports them.
        q_lengths, k_lengths = (
            np.asarray(size if x is None or not are_known else x).clip(0, size)
            for x, size in zip(lengths, (queries, keys), strict=True)
        )
        # A key of an unfinished group is padding, unless no query can see any key, as in a decode step.
        sees_none = queries < masks.compression and np.any((q_lengths > 0) & (k_lengths > 0))
        if sees_none or np.any(_leaves_keys_unseen(q_lengths, k_lengths, masks.compression)):
            raise ValueError(
                f"{queries} queries have {keys} keys of {masks.compression} tokens: {_UNSEEN_KEYS}"
            )


def _leaves_keys_unseen(q_lengths: Any, k_lengths: Any, compression: int) -> Any:
    """Whether there are more keys than groups that the queries begin, if they stand from position 0."""
    return (q_lengths > 0) & (k_lengths > (q_lengths - 1) // compression + 1)


def as_list_masks(
    q: Array, *, causal: Any, key_range: Any, block_size: int, on_pages: bool = False
) -> tuple[bool, tuple[Any, Any] | None]:
    """Checks the masks of a sparse attention. Returns whether its lists are cut at the query, and the range.

    Without `causal`, single keys are attended as listed. A block may reach past its query, so on pages it is
    cut there, and from arrays, which need not be causal at all, it is in doubt.
    """
    bounds = as_key_range(key_range, q.shape[:-2])
    if causal is not None:
        return checks.as_flag("causal", causal), bounds
    if block_size > 1 and not on_pages and bounds is None:
        raise ValueError(
            f"block_size is {block_size} with no mask, so a query would see the later keys of its own block; "
            "pass causal=True to hide them, a key_range, or causal=False to attend to whole blocks"
        )
    return block_size > 1 and on_pages, bounds


def as_window(window: Any, causal: bool) -> int | None:
    if window is None:
        return None
    size = checks.as_static_int("window", window, 1)
    if not causal:
        raise ValueError("window was given with causal=False; a window ends at the query, so it is causal")
    return min(size, _INT32_MAX)


def as_lengths(name: str, lengths: Any, sequences: int) -> Any:
    """None, or one length per sequence."""
    if lengths is None:
        return None
    return checks.as_per_sequence(name, lengths, sequences, f"there are {sequences} sequences")


def as_key_range(key_range: Any, queries: tuple[int, ...]) -> tuple[Any, Any] | None:
    """A pair of integer arrays that broadcast to `queries`, which is `[B, T]` or `[tokens]`."""
    if key_range is None:
        return None
    if not isinstance(key_range, tuple | list) or len(key_range) != 2:
        raise TypeError(f"key_range is a {type(key_range).__name__}; expected a pair (start, end)")
    start, end = (checks.as_indices("key_range", x) for x in key_range)
    return _as_per_query("key_range's start", start, queries), _as_per_query("key_range's end", end, queries)


def _as_per_query(name: str, x: Any, queries: tuple[int, ...]) -> Any:
    x = checks.as_indices(name, x)
    sizes = zip(x.shape[::-1], queries[::-1], strict=False)
    if x.ndim > len(queries) or any(n not in (1, m) for n, m in sizes):
        rows = "B, T" if len(queries) == 2 else "tokens"
        expected = f"[{rows}], here {list(queries)}, or a shape that broadcasts to it"
        raise ValueError(f"{name} has shape {x.shape}; expected {expected}")
    return x[None] if x.ndim == 1 < len(queries) else x


def clamp_lengths(name: str, lengths: Array | None, x: Array) -> Array:
    """`[B]` lengths of `x`, `[B, length, ...]`: all of it by default."""
    sequences, limit = x.shape[:2]
    return checks.clamp_counts(name, jnp.int32(limit) if lengths is None else lengths, sequences, limit)


def visible_keys(
    queries: int, q_lengths: Array, k_lengths: Array, causal: bool, key_range: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    """The keys `[start, end)` that each of `[B, queries]` sees, or `[0, 0)`. The lengths are in range."""
    later = q_lengths[:, None] - 1 - jnp.arange(queries, dtype=jnp.int32)[None]
    start = jnp.zeros_like(later)
    end = k_lengths[:, None] - later * int(causal)
    if key_range is not None:
        start = jnp.maximum(start, key_range[0])
        end = jnp.minimum(end, key_range[1])
    sees = (later >= 0) & (end > start)
    return jnp.where(sees, start, 0), jnp.where(sees, end, 0)
