"""The static sizes of the sparse kernels, and their keys and slots in the form that all of them take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec, filled_tiles
from jaxops._core.config import config_for, setting
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES, PageLayout
from jaxops._core.sizes import ceil_pow2, floor_pow2, pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, refusal, resident_room

_MOST_ELEMENTS = 1 << 13  # The most channels in one token, or in one query's 128 heads.
_MOST_WINDOWS = 4
_MOST_SLOTS = 1 << 14  # Two copies of a query's pages and rows are in scalar memory.


@dataclasses.dataclass(frozen=True)
class Config:
    block_slots: int = 512
    block_elements: int = 1 << 18
    """The most elements in a tile of slots, which is 1 MiB of words."""
    chunk_elements: int = 1 << 26
    """The most elements in a chunk. Queries and results are padded to whole tiles a chunk at a time."""
    resident: int | None = setting(None, (0, 1))
    """Whether keys stay in vector memory if they fit. By default they do if slots outnumber keys."""
    resident_keys: int | None = None
    """The number of keys that fit. By default it follows from the chip's vector memory."""
    rows_together: int = 32
    """One loop trip moves this many resident tokens, or a quarter as many if each takes several loads."""
    copies_together: int = 16
    """One loop trip starts this many DMAs."""


def _lanes(channels: int) -> int:
    return round_up(channels, TPU_LANES)


def sparse_refusal(target: Target, spec: SparseSpec) -> str | None:
    if spec.slots > _MOST_SLOTS:
        return f"{spec.slots} slots do not fit in scalar memory; the limit is {_MOST_SLOTS}"
    width = _lanes(spec.dim) + _lanes(spec.value_dim)
    if spec.groups * width * max(spec.ratio, TPU_LANES) > _MOST_ELEMENTS * TPU_LANES:
        return f"{spec.groups} groups of {spec.ratio} heads of size {spec.dim} do not fit in vector memory"
    return refusal(target, spec.q_dtype, spec.k_dtype, spec.v_dtype or spec.k_dtype)


def selection_drawback(spec: SparseSpec) -> str | None:
    if spec.is_plain:
        return soft_cap_drawback(spec.soft_cap)
    return (
        "with blocks, a key range or a list for each key head the kernel has not been through the TPU "
        "compiler; name implementation='tpu' to run it"
    )


def soft_cap_drawback(soft_cap: float | None) -> str | None:
    untried = "with soft_cap the kernel has not been through the TPU compiler; name it to run it"
    return None if soft_cap is None else untried


def tokens_in_row(layout: PageLayout) -> int:
    """Returns how many consecutive tokens share a row of 32-bit words, the least that a DMA moves."""
    return layout.fold * 4 // layout.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class GatherGeometry:
    """The tile sizes of a call, and whether its keys are fetched by DMA or stay in vector memory."""

    spec: SparseSpec
    layouts: Sequence[PageLayout]
    """The layouts of the pools that are read: one, or the keys' and the values'."""
    value_lanes: slice
    """The lanes of the last pool that hold the values."""
    tile: int
    """The number of slots in one tile."""
    config: Config
    resident: bool = False
    """Whether a page stays in vector memory while its queries go by."""
    windows: int = 1
    """The number of pages that one sequence takes in `one_pool`."""
    piece: int = 1
    """The consecutive tokens that one DMA brings. It divides a block, a page and a tile."""

    @classmethod
    def of(
        cls, spec: SparseSpec, layouts: Sequence[PageLayout], value_lanes: slice, target: Target
    ) -> "GatherGeometry":
        config = config_for(Config, target)
        most = floor_pow2(config.block_elements // (spec.groups * sum(x.lanes for x in layouts)))
        tile = min(max(min(most, ceil_pow2(spec.slots)), TPU_LANES), config.block_slots)
        piece = math.gcd(spec.block_size, tile, layouts[0].page_size)
        packing, *others = set(map(tokens_in_row, layouts))
        return cls(spec, layouts, value_lanes, tile, config, piece=1 if others or piece % packing else piece)

    @property
    def phases(self) -> int:
        """The number of slots that one fetched row serves."""
        return 1 if self.piece == 1 else tokens_in_row(self.layouts[0])

    @property
    def rows(self) -> int:
        """The heads of a group, padded to whole tiles of 16 bits."""
        return round_up(self.spec.ratio, 2 * TPU_SUBLANES)

    @property
    def spare(self) -> int:
        """The first token of zeros in a page of `one_pool`."""
        return round_up(self.layouts[0].page_size, TPU_SUBLANES)

    @property
    def token_rows(self) -> int:
        """The number of 128-lane rows that one token takes in a resident page."""
        return self.spec.groups * self.layouts[0].lanes // TPU_LANES

    @property
    def dtype(self) -> DTypeLike:
        """The type of the products' operands."""
        return jnp.float32 if jnp.dtype(jnp.float32) in self.spec[:3] else jnp.bfloat16

    def by_group(self, x: Array, lanes: int) -> Array:
        """Reshapes and pads `[b, t, H, channels]` to `[b * t, G, rows, lanes]`."""
        return pad_to(x.reshape(-1, self.spec.groups, self.spec.ratio, x.shape[3]), {2: self.rows, 3: lanes})

    def by_head(self, x: Array, queries: tuple[int, ...], channels: int) -> Array:
        """Undoes `by_group`, for queries of the shape `[b, t]`."""
        return x[:, :, : self.spec.ratio, :channels].reshape(*queries, -1, channels)

    def by_tile(self, x: Array, padding: float) -> Array:
        """Pads and reshapes `[b, t, K]` to `[b * t, tiles, tile]`."""
        return pad_to(x, {2: round_up(x.shape[2], self.tile)}, padding).reshape(
            x.shape[0] * x.shape[1], -1, self.tile
        )

    def multiply(self, equation: str, a: Array, b: Array) -> Array:
        precision = lax.Precision.DEFAULT if self.dtype == jnp.bfloat16 else None
        operands = a.astype(self.dtype), b.astype(self.dtype)
        return jnp.einsum(equation, *operands, precision=precision, preferred_element_type=jnp.float32)


def one_pool(
    args: SparseAttentionArgs, target: Target, backward: bool = False
) -> tuple[GatherGeometry, Array]:
    """Makes a float32 pool of keys that are not paged, with their values beside them, so one move takes both.

    A page is a sequence, or a window of one, and ends in a tile of zeros: one for each empty slot of a tile.
    The pool is `[pages, G, tokens, lanes]` for DMAs, or `[pages, rows, 128]` if a page is to be resident.
    """
    parts = [
        pad_to(x.astype(jnp.float32), {3: _lanes(x.shape[3])}) for x in (args.k, args.v) if x is not None
    ]
    pool = jnp.concatenate(parts, 3)
    first = parts[0].shape[3] * (len(parts) - 1)
    _, num_keys, num_groups, lanes = pool.shape
    values = slice(first, first + _lanes(args.value_dim))
    geometry = GatherGeometry.of(args.spec, [PageLayout.plain(jnp.float32, num_keys, lanes)], values, target)

    # The backward pass holds the sums too. Being a sum over slots, it can take the keys a window at a time.
    room = resident_room(target) // (4 * num_groups * lanes * (1 + backward)) - geometry.tile - TPU_SUBLANES
    config = geometry.config
    windows = pl.cdiv(
        num_keys, config.resident_keys // (1 + backward) if config.resident_keys else max(room, 1)
    )
    wanted = args.indices[0].size >= num_keys if config.resident is None else config.resident
    if geometry.piece > 1 or not (wanted and windows <= (_MOST_WINDOWS if backward else 1)):
        return geometry, pad_to(pool, {1: geometry.spare + geometry.tile}).swapaxes(1, 2)
    window = pl.cdiv(num_keys, windows)
    layouts = [PageLayout.plain(jnp.float32, window, lanes)]
    geometry = dataclasses.replace(geometry, layouts=layouts, resident=True, windows=windows)
    pool = pad_to(pool, {1: windows * window}).reshape(-1, window, num_groups * lanes)
    return geometry, pad_to(pool, {1: geometry.spare + geometry.tile}).reshape(len(pool), -1, TPU_LANES)


def from_one_pool(geometry: GatherGeometry, pool: Array, like: Array) -> Array:
    """Undoes `one_pool`, and returns `[B, S, G, lanes]` for keys shaped as `like` is."""
    batch, num_keys, num_groups, _ = like.shape
    layout = geometry.layouts[0]
    pages = (
        pool.reshape(len(pool), -1, num_groups, layout.lanes) if geometry.resident else pool.swapaxes(1, 2)
    )
    return pages[:, : layout.page_size].reshape(batch, -1, num_groups, layout.lanes)[:, :num_keys]


class SlotLists(NamedTuple):
    """The slots of `n` queries."""

    tiles: Ref
    """The number of tiles that reach the last filled slot, `[n, 1, 1]`."""
    pages: Ref
    """Each piece's page, `[n, 1, pieces]`, or `[n, 1, 1]` if a query has one. Every page is safe to read."""
    tokens: Ref
    """Each piece's place in its page, `[n, 1, pieces]`."""
    marks: Ref
    """Each slot's place for the vector unit, with -1 in an empty slot, `[n, tiles, tile]`."""

    @classmethod
    def of(
        cls, geometry: GatherGeometry, pages: Array, tokens: Array, filled: Array, spare: int | None = None
    ) -> "SlotLists":
        """Takes `[b, t, K]` arrays. Empty slots read the tile of tokens from `spare` on, or else token 0."""
        marks = geometry.by_tile(jnp.where(filled, tokens, -1), -1)
        empty = 0 if spare is None else spare + lax.broadcasted_iota(jnp.int32, marks.shape, 2)
        tokens = jnp.where(marks >= 0, marks, empty)
        pages = pages if pages.shape[2] == 1 else geometry.by_tile(pages, 0)
        flat = [x.reshape(len(marks), 1, -1) for x in (pages, tokens, marks)]
        lists = cls(filled_tiles(flat[2] >= 0, geometry.tile)[..., None], flat[0], flat[1], marks)
        return lists if geometry.piece == 1 else lists._by_piece(geometry)

    def _by_piece(self, geometry: GatherGeometry) -> "SlotLists":
        """Keeps one address for each piece, and orders a tile's marks by their place within a fetched row."""
        pieces = (len(self.marks), 1, -1, geometry.piece)
        pages, tokens, marks = self.pages[...], self.tokens[...], self.marks[...]
        last = marks.reshape(pieces).max(3)
        tokens = jnp.where(last >= 0, last - last % geometry.piece, tokens.reshape(pieces)[..., 0])
        pages = pages if pages.shape[2] == 1 else pages.reshape(pieces).max(3)
        marks = marks.reshape(*marks.shape[:2], -1, geometry.phases).swapaxes(2, 3)
        return self._replace(pages=pages, tokens=tokens, marks=marks.reshape(self.marks.shape))

    @classmethod
    def of_sequences(
        cls, geometry: GatherGeometry, first: Array, indices: Array, window: Array | int = 0
    ) -> "SlotLists":
        """Lists slots of `one_pool`, from the sequence `first` on. `indices` count from the `window`."""
        sequence = first + lax.broadcasted_iota(jnp.int32, (*indices.shape[:2], 1), 0)
        filled = (indices >= 0) & (indices < geometry.layouts[0].page_size)
        return cls.of(geometry, sequence * geometry.windows + window, indices, filled, geometry.spare)
