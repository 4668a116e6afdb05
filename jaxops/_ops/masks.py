"""The one set of masks: checks them, refuses those that are in doubt, and turns them into ranges of keys.

Every attention, indexer and warm-up loss comes through here, so an implementation sees only each query's
range.
"""

from typing import NamedTuple, Self, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.record import Record, static
from jaxops._core.jax_internals import checked
from jaxops._core.ragged import find_runs
from jaxops._dispatch import checks
from jaxops._parallel.sharding import gathered, is_concrete

_Lengths = Array | np.ndarray
_INT32_MAX = 2**31 - 1
_UNSEEN_KEYS = (
    "with compression, query t stands at position t by default, which leaves keys that no query can see; "
    "pass q_positions to say where the queries stand, as a decode step or a later chunk must"
)


class MaskKeywords(TypedDict, total=False):
    """The masks beside `causal`, whose default differs between the operators."""

    window: int | None
    key_range: tuple[ArrayLike, ArrayLike] | None
    q_positions: ArrayLike | None
    compression: int


class Rows(NamedTuple):
    """Where each query is among its sequence's. Each array broadcasts to `[B, T]`, or to `[tokens]`."""

    row: Array
    q_length: Array
    k_length: Array
    sequence: Array | None = None
    """None unless the queries are packed."""

    @classmethod
    def padded(cls, queries: int, q_lengths: Array, k_lengths: Array) -> Self:
        return cls(jnp.arange(queries, dtype=jnp.int32)[None], q_lengths[:, None], k_lengths[:, None])

    @classmethod
    def packed(cls, tokens: int, starts: Array, q_lengths: Array, k_lengths: Array) -> Self:
        sequence, row, is_live = find_runs(starts, q_lengths, tokens)
        q_length = jnp.where(is_live, q_lengths[sequence], 0)
        return cls(jnp.where(is_live, row, 0), q_length, gathered(k_lengths)[sequence], sequence)

    @property
    def is_live(self) -> Array:
        """False for padding."""
        return self.row < self.q_length

    @property
    def step_start(self) -> Array:
        """The position of the sequence's first query, if its last one stands at its last key."""
        return self.k_length - self.q_length

    def own(self, by_sequence: Array) -> Array:
        """Each query's entry of a `[B, T, ...]` array."""
        if self.sequence is None:
            return by_sequence
        return gathered(by_sequence).at[self.sequence, self.row].get(mode="clip")


class Masks(Record):
    """A call's masks, with their shapes checked. Each array broadcasts to `[B, T]`, or to `[tokens]`."""

    key_range: tuple[Array, Array] | None
    q_positions: Array | None
    causal: bool = static()
    compression: int = static()
    window: int | None = static()
    q_lengths: Array | None = None
    """`[B]`, for keys in an array. Pages have their lengths in a `Step`."""
    k_lengths: Array | None = None

    @property
    def follows_from_lengths(self) -> bool:
        return self.key_range is None and self.q_positions is None

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        """`ranges_of` the queries `[B, T, ...]`, for the keys `[B, S, ...]`."""
        lengths = clamp_lengths("q_lengths", self.q_lengths, q), clamp_lengths("k_lengths", self.k_lengths, k)
        return self.ranges_of(Rows.padded(q.shape[1], *lengths))

    def ranges_of(self, rows: Rows) -> tuple[Array, Array]:
        """The keys `[start, end)` that each query sees, or `[0, 0)`. Both are int32."""
        positions = self._positions(rows)
        end = self._whole_groups(positions) if self.causal else jnp.where(positions >= 0, rows.k_length, 0)
        if self.window is None:
            return self.limited(rows, jnp.int32(0), end)
        return self.limited(rows, self._whole_groups(jnp.maximum(positions, -1) - self.window), end)

    def limited(self, rows: Rows, start: Array, end: Array) -> tuple[Array, Array]:
        """What the lengths and `key_range` leave of these ranges. No `start` is below 0."""
        end = jnp.minimum(end, rows.k_length)
        if self.key_range is not None:
            start, end = jnp.maximum(start, self.key_range[0]), jnp.minimum(end, self.key_range[1])
        sees = rows.is_live & (end > start)
        return jnp.where(sees, start, 0), jnp.where(sees, end, 0)

    def _positions(self, rows: Rows) -> Array:
        if self.q_positions is not None:
            return self.q_positions
        if not self.causal:
            return rows.row
        if self.compression == 1:
            return rows.step_start + rows.row
        is_in_doubt = _leaves_keys_unseen(rows.q_length, rows.k_length, self.compression)
        return checked(rows.row, jnp.logical_not(is_in_doubt), _UNSEEN_KEYS)

    def _whole_groups(self, position: Array) -> Array:
        """How many keys stand only for tokens up to `position`."""
        tokens = jnp.clip(position, -1, _INT32_MAX - 1) + 1
        return tokens if self.compression == 1 else tokens // self.compression


def as_masks(queries: tuple[int, ...], causal: object, **given: Unpack[MaskKeywords]) -> Masks:
    """Checks the five masks of a call whose `queries` are `[B, T]` or `[tokens]`."""
    causal = checks.as_flag("causal", causal)
    positions = given["q_positions"]
    return Masks(
        key_range=as_key_range(given["key_range"], queries),
        q_positions=None if positions is None else _as_per_query("q_positions", positions, queries),
        causal=causal,
        compression=min(checks.as_static_int("compression", given["compression"], 1), _INT32_MAX),
        window=as_window(given["window"], causal),
    )


def as_array_masks(
    q: Array,
    k: Array,
    causal: object,
    q_lengths: ArrayLike | None = None,
    k_lengths: ArrayLike | None = None,
    **given: Unpack[MaskKeywords],
) -> Masks:
    """Checks the masks and lengths of a call with the queries `[B, T, ...]` and the keys `[B, S, ...]`."""
    masks = as_masks(q.shape[:2], causal, **given).replace(
        q_lengths=as_lengths("q_lengths", q_lengths, len(q)),
        k_lengths=as_lengths("k_lengths", k_lengths, len(q)),
    )
    if masks.causal and masks.q_positions is None:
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


def _leaves_keys_unseen(q_lengths: _Lengths, k_lengths: _Lengths, compression: int) -> Array | np.ndarray:
    """Whether there are more keys than groups that the queries begin, if they stand from position 0."""
    return (q_lengths > 0) & (k_lengths > (q_lengths - 1) // compression + 1)


def cuts_lists(causal: object, block_size: int, on_pages: bool, **given: Unpack[MaskKeywords]) -> bool:
    """Whether a sparse attention's lists are cut at the query, which its `causal=None` leaves to this.

    Single keys are then attended as listed, unless a mask says where the query stands. A block may reach past
    its query, so on pages it is cut there, and from arrays, which need not be causal at all, it is in doubt.
    """
    if causal is not None:
        return checks.as_flag("causal", causal)
    if block_size > 1 and not on_pages and given["key_range"] is None:
        raise ValueError(
            f"block_size is {block_size} with no mask, so a query would see the later keys of its own block; "
            "pass causal=True to hide them, a key_range, or causal=False to attend to whole blocks"
        )
    is_compressed = checks.as_static_int("compression", given["compression"], 1) > 1
    is_placed = is_compressed or given["window"] is not None or given["q_positions"] is not None
    return is_placed or (block_size > 1 and on_pages)


def as_window(window: object, causal: bool) -> int | None:
    if window is None:
        return None
    size = checks.as_static_int("window", window, 1)
    if not causal:
        raise ValueError("window was given with causal=False; a window ends at the query, so it is causal")
    return min(size, _INT32_MAX)


def as_lengths(name: str, lengths: ArrayLike | None, sequences: int) -> Array | None:
    """None, or one length per sequence."""
    if lengths is None:
        return None
    return checks.as_per_sequence(name, lengths, sequences, f"there are {sequences} sequences")


def as_key_range(key_range: object, queries: tuple[int, ...]) -> tuple[Array, Array] | None:
    """A pair of integer arrays that broadcast to `queries`, which is `[B, T]` or `[tokens]`."""
    if key_range is None:
        return None
    if not isinstance(key_range, tuple | list) or len(key_range) != 2:
        raise TypeError(f"key_range is a {type(key_range).__name__}; expected a pair (start, end)")
    start, end = (checks.as_indices("key_range", x) for x in key_range)
    return _as_per_query("key_range's start", start, queries), _as_per_query("key_range's end", end, queries)


def _as_per_query(name: str, given: object, queries: tuple[int, ...]) -> Array:
    x = checks.as_indices(name, given)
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
