"""The static sizes of the sparse kernels, and their keys and slots in the form that all of them take."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec, filled_tiles
from jaxops._core.config import config_for, setting
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES, PageLayout
from jaxops._core.sizes import ceil_div, ceil_pow2, floor_pow2, pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, refusal, resident_room

_MOST_ELEMENTS = 1 << 13  # Of one token, or of one query's 128 heads.
_MOST_WINDOWS = 4
_MOST_SLOTS = 1 << 14  # Two copies of a query's pages and rows are in scalar memory.


@dataclasses.dataclass(frozen=True)
class Config:
    block_slots: int = 512
    block_elements: int = 1 << 18
    """Of a tile of slots: 1 MiB of words."""
    chunk_elements: int = 1 << 26
    """Queries and results are padded to whole tiles a chunk at a time."""
    resident: int | None = setting("resident", None, (0, 1))
    """Whether keys stay in vector memory if they fit. By default they do if slots outnumber keys."""
    resident_keys: int | None = None
    """How many fit. By default it follows from the chip's vector memory."""
    rows_together: int = 32
    """Resident tokens that one loop trip moves, or a quarter as many if each takes several loads."""
    copies_together: int = 16
    """DMAs that one loop trip starts."""


def _lanes(channels: int) -> int:
    return round_up(channels, TPU_LANES)


def sparse_refusal(target: Target, heads: SparseSpec) -> str | None:
    if heads.slots > _MOST_SLOTS:
        return f"{heads.slots} slots do not fit in scalar memory; the limit is {_MOST_SLOTS}"
    width = _lanes(heads.dim) + _lanes(heads.value_dim)
    if heads.groups * width * max(heads.ratio, TPU_LANES) > _MOST_ELEMENTS * TPU_LANES:
        return f"{heads.groups} groups of {heads.ratio} heads of size {heads.dim} do not fit in vector memory"
    return refusal(target, heads.q_dtype, heads.k_dtype, heads.v_dtype or heads.k_dtype)


@dataclasses.dataclass(frozen=True)
class Geometry:
    heads: SparseSpec
    layouts: Sequence[PageLayout]
    """Of the pools that are read: one, or the keys' and the values'."""
    value_lanes: slice
    """Where the values are in the last pool."""
    tile: int
    config: Config
    resident: bool = False
    """Whether a page stays in vector memory while its queries go by."""
    windows: int = 1
    """The pages of one sequence, in `one_pool`."""

    @classmethod
    def of(
        cls, heads: SparseSpec, layouts: Sequence[PageLayout], value_lanes: slice, target: Target
    ) -> "Geometry":
        config = config_for(Config, target)
        most = floor_pow2(config.block_elements // (heads.groups * sum(x.lanes for x in layouts)))
        tile = min(max(min(most, ceil_pow2(heads.slots)), TPU_LANES), config.block_slots)
        return cls(heads, layouts, value_lanes, tile, config)

    @property
    def rows(self) -> int:
        """The heads of a group, padded to whole tiles of 16 bits."""
        return round_up(self.heads.ratio, 2 * TPU_SUBLANES)

    @property
    def spare(self) -> int:
        """The first token of zeros in a page of `one_pool`."""
        return round_up(self.layouts[0].page_size, TPU_SUBLANES)

    @property
    def token_rows(self) -> int:
        """Of a resident page."""
        return self.heads.groups * self.layouts[0].lanes // TPU_LANES

    @property
    def dtype(self) -> Any:
        """Of the products' operands."""
        return jnp.float32 if jnp.dtype(jnp.float32) in self.heads[:3] else jnp.bfloat16

    def by_group(self, x: Array, lanes: int) -> Array:
        """`[b, t, H, channels]` as `[b * t, G, rows, lanes]`."""
        return pad_to(
            x.reshape(-1, self.heads.groups, self.heads.ratio, x.shape[3]), {2: self.rows, 3: lanes}
        )

    def by_head(self, x: Array, queries: tuple[int, ...], channels: int) -> Array:
        return x[:, :, : self.heads.ratio, :channels].reshape(*queries, -1, channels)

    def by_tile(self, x: Array, padding: float) -> Array:
        """`[b, t, K]` as `[b * t, tiles, tile]`."""
        return pad_to(x, {2: round_up(x.shape[2], self.tile)}, padding).reshape(
            x.shape[0] * x.shape[1], -1, self.tile
        )

    def multiply(self, equation: str, a: Array, b: Array) -> Array:
        precision = lax.Precision.DEFAULT if self.dtype == jnp.bfloat16 else None
        operands = a.astype(self.dtype), b.astype(self.dtype)
        return jnp.einsum(equation, *operands, precision=precision, preferred_element_type=jnp.float32)


def one_pool(args: SparseAttentionArgs, target: Target, backward: bool = False) -> tuple[Geometry, Array]:
    """Keys that are not paged, in float32 and with their values beside them, so that one move takes both.

    A page is a sequence, or a window of one, and ends in a tile of zeros: one for each empty slot of a tile.
    The pool is `[pages, G, tokens, lanes]` for DMAs, or `[pages, rows, 128]` if a page is to be resident.
    """
    parts = [
        pad_to(x.astype(jnp.float32), {3: _lanes(x.shape[3])}) for x in (args.k, args.v) if x is not None
    ]
    pool, first = jnp.concatenate(parts, 3), parts[0].shape[3] * (len(parts) - 1)
    (_, keys, groups, lanes), values = pool.shape, slice(first, first + _lanes(args.value_dim))
    geometry = Geometry.of(args.spec, [PageLayout.plain(jnp.float32, keys, lanes)], values, target)

    # The backward pass holds the sums too. Being a sum over slots, it can take the keys a window at a time.
    room = resident_room(target) // (4 * groups * lanes * (1 + backward)) - geometry.tile - TPU_SUBLANES
    config = geometry.config
    windows = ceil_div(keys, config.resident_keys // (1 + backward) if config.resident_keys else max(room, 1))
    wanted = args.indices[0].size >= keys if config.resident is None else config.resident
    if not (wanted and windows <= (_MOST_WINDOWS if backward else 1)):
        return geometry, pad_to(pool, {1: geometry.spare + geometry.tile}).swapaxes(1, 2)
    window = ceil_div(keys, windows)
    layouts = [PageLayout.plain(jnp.float32, window, lanes)]
    geometry = dataclasses.replace(geometry, layouts=layouts, resident=True, windows=windows)
    pool = pad_to(pool, {1: windows * window}).reshape(-1, window, groups * lanes)
    return geometry, pad_to(pool, {1: geometry.spare + geometry.tile}).reshape(len(pool), -1, TPU_LANES)


def from_one_pool(geometry: Geometry, pool: Array, like: Array) -> Array:
    """`[B, S, G, lanes]`, for keys `like` those."""
    (batch, keys, groups, _), layout = like.shape, geometry.layouts[0]
    pages = pool.reshape(len(pool), -1, groups, layout.lanes) if geometry.resident else pool.swapaxes(1, 2)
    return pages[:, : layout.page_size].reshape(batch, -1, groups, layout.lanes)[:, :keys]


class Lists(NamedTuple):
    """The slots of `n` queries."""

    tiles: Ref
    """`[n, 1, 1]`: how many reach the last filled slot."""
    pages: Ref
    """`[n, 1, slots]`, or `[n, 1, 1]` if a query's slots share theirs. An empty slot's is safe to read."""
    tokens: Ref
    """`[n, 1, slots]`: each slot's place in its page."""
    marks: Ref
    """`[n, tiles, tile]`: the same for the vector unit, and -1 in an empty slot."""

    @classmethod
    def of(
        cls, geometry: Geometry, pages: Array, tokens: Array, filled: Array, spare: int | None = None
    ) -> "Lists":
        """From `[b, t, K]` arrays. Empty slots read the tile of tokens from `spare` on, or else token 0."""
        marks = geometry.by_tile(jnp.where(filled, tokens, -1), -1)
        empty = 0 if spare is None else spare + lax.broadcasted_iota(jnp.int32, marks.shape, 2)
        tokens, pages = (
            jnp.where(marks >= 0, marks, empty),
            pages if pages.shape[2] == 1 else geometry.by_tile(pages, 0),
        )
        flat = [x.reshape(len(marks), 1, -1) for x in (pages, tokens, marks)]
        return cls(filled_tiles(flat[2] >= 0, geometry.tile)[..., None], flat[0], flat[1], marks)

    @classmethod
    def of_sequences(
        cls, geometry: Geometry, first: Array, indices: Array, window: Array | int = 0
    ) -> "Lists":
        """For `one_pool`, from the sequence `first` on. `indices` count from the start of the `window`."""
        sequence = first + lax.broadcasted_iota(jnp.int32, (*indices.shape[:2], 1), 0)
        filled = (indices >= 0) & (indices < geometry.layouts[0].page_size)
        return cls.of(geometry, sequence * geometry.windows + window, indices, filled, geometry.spare)
