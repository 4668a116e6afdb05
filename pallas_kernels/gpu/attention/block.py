"""What one block of a paged attention kernel works on: its query rows, its key tiles and their pages."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionGeometry, AttentionTiling
from jaxops.pallas_kernels.gpu.lib.launch import load
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, block_index, div, rem


@dataclasses.dataclass(frozen=True)
class Grid:
    """Blocks are (item, head). An item is a unit, which is a sequence's tile of rows, or a split of one."""

    geometry: AttentionGeometry
    heads: int
    row_tiles: int
    split: bool
    in_place_queries: bool
    """Whether queries and results stay `[B, T, H, D]`, with one head a block, and not `[B, G, rows, D]`."""

    @property
    def tile_rows(self) -> int:
        return self.geometry.tiling.consumers * self.geometry.tiling.consumer_rows

    @property
    def tiles_per_result(self) -> int:
        """The tiles of rows in one entry of the results' first axis, which is a split or a sequence."""
        return 1 if self.split else self.row_tiles

    @property
    def lse_rows(self) -> int:
        return round_up(self.tile_rows * self.tiles_per_result, ROWS)

    def rows_of(self, ref: Ref, *outer: Array | int, head: Array, first: Array) -> Ref:
        rows = pl.ds(first, self.geometry.tiling.consumer_rows)
        return ref.at[(*outer, rows, head) if self.in_place_queries else (*outer, head, rows)]


class Inputs(NamedTuple):
    q: Ref
    """The queries, with a leading axis for their 16-bit terms."""
    k: Ref
    v: Ref
    page_table: Ref
    lengths: Ref
    q_lengths: Ref
    layer: Ref
    logit_scale: Ref
    v_scale: Ref
    sinks: Ref
    """Each row's sink, `[heads, rows]`."""
    items: Ref
    """`Splits.items` if the keys are split, and None otherwise."""


class Lookup(NamedTuple):
    places: list[tuple[Array, Array]]
    """For each piece of a tile, this holds a page that is safe to read and the first row in it."""
    present: Array
    """Bit `i` is set if piece `i` has a page."""


def piece_of(key: Array, tiling: AttentionTiling) -> Array:
    return lax.shift_right_logical(key, jnp.int32(tiling.piece.bit_length() - 1))


def is_present(present: Array, key: Array, tiling: AttentionTiling) -> Array:
    """Returns whether each `key` of a tile is on a page that exists."""
    return (lax.shift_right_logical(jnp.broadcast_to(present, key.shape), piece_of(key, tiling)) & 1) == 1


def has_work(grid: Grid, refs: Inputs) -> Array | bool:
    """Returns False in a block whose item the splits did not need."""
    return refs.items[block_index(grid.heads)[0], 0] >= 0 if grid.split else True


@dataclasses.dataclass(frozen=True)
class BlockWork:
    """The query rows and the key tiles that one block works on. A step counts tiles from its first."""

    grid: Grid
    refs: Inputs
    num_pages: int
    item: Array
    head: Array
    kv_head: Array
    sequence: Array
    first_row: Array
    first_tile: Array
    num_tiles: Array
    length: Array
    q_length: Array

    @classmethod
    def find(cls, grid: Grid, refs: Inputs, pool_shape: tuple[int, ...]) -> "BlockWork":
        _, num_pages, kv_heads, *_ = pool_shape
        item, head = block_index(grid.heads)
        unit = refs.items[item, 0] if grid.split else item
        sequence = div(unit, grid.row_tiles)
        row_tile = rem(unit, grid.row_tiles)
        lengths = (refs.lengths[sequence], refs.q_lengths[sequence])
        if grid.split:
            first_row = row_tile * grid.tile_rows
            tiles = (refs.items[item, 1], refs.items[item, 2])
        else:  # The last rows of a causal prefill have the most keys, so they start first.
            first_row = (grid.row_tiles - 1 - row_tile) * grid.tile_rows
            tiles = grid.geometry.tile_range(first_row, *lengths)
        kv_head = div(head, grid.heads // kv_heads)
        return cls(grid, refs, num_pages, item, head, kv_head, sequence, first_row, *tiles, *lengths)

    @property
    def geometry(self) -> AttentionGeometry:
        return self.grid.geometry

    def first_slot(self, step: Array) -> Array:
        return (self.first_tile + step) * self.geometry.tiling.block_kv

    def look_up(self, step: Array) -> Lookup:
        tiling = self.geometry.tiling
        rows = tiling.k.rows
        # Pieces past the length read the last live page again, from L2, so that every tile counts alike.
        last_entry = div(self.geometry.slot_of(self.length - 1), rows)
        places = []
        present = jnp.int32(0)
        for i in range(tiling.pieces):
            first = self.first_slot(step) + i * tiling.piece
            page = self.refs.page_table[self.sequence, jnp.minimum(div(first, rows), last_entry)]
            exists = (page >= 0) & (page < self.num_pages)
            row = rem(div(first, tiling.piece), rows // tiling.piece) * tiling.piece
            places.append((jnp.where(exists, page, 0), row))
            present |= jnp.where(exists, jnp.int32(1 << i), 0)
        return Lookup(places, present)

    def live_keys(self, step: Array) -> tuple[Array, Array]:
        """Returns the part of this tile that any query of the sequence may see, from the tile's start."""
        start, _ = self.geometry.visible(0, self.length, self.q_length)
        return start - self.first_slot(step), self.geometry.slot_of(self.length) - self.first_slot(step)

    def load_sinks(self, first_row: Array) -> Array:
        rows = self.refs.sinks.at[self.head, pl.ds(first_row, ROWS)]
        sinks = load(rows, PER_ROW)
        # A sink counts once, in the first split.
        return jnp.where(self.refs.items[self.item, 3] == 1, sinks, -jnp.inf) if self.grid.split else sinks

    def destinations(self, out_ref: Ref, lse_ref: Ref, first_row: Array) -> tuple[Ref, Ref]:
        """Returns where the results of a warpgroup's rows go."""
        owner, row = (
            (self.item, first_row - self.first_row) if self.grid.split else (self.sequence, first_row)
        )
        out = self.grid.rows_of(out_ref, owner, head=self.head, first=row)
        return out, lse_ref.at[owner, self.head, pl.ds(row, ROWS)]
