"""Finds a tile of keys in a sequence's pages. A *piece* is the part of a tile that lies in one page."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Index, Ref, div, rem


class TilePages(NamedTuple):
    places: list[tuple[Array, Array]]
    """For each piece, a page that is safe to read, and the first row in it."""
    present: Array
    """Bit `i` is set if piece `i` has a page."""


class Paging(NamedTuple):
    """Both sizes are powers of two, or the page is a whole number of tiles."""

    block_kv: int
    page_rows: int
    num_pages: int

    @property
    def piece(self) -> int:
        return min(self.block_kv, self.page_rows)

    @property
    def pieces(self) -> int:
        return self.block_kv // self.piece

    def look_up(self, table: Ref, tile: Array, last_entry: Index) -> TilePages:
        """`table` is the sequence's row. Pieces past `last_entry` read that page again, from L2."""
        per_page = self.page_rows // self.piece
        places = []
        present = jnp.int32(0)
        for i in range(self.pieces):
            index = tile * self.pieces + i
            page = table[jnp.minimum(div(index, per_page), last_entry)]
            exists = (page >= 0) & (page < self.num_pages)
            places.append((jnp.where(exists, page, 0), rem(index, per_page) * self.piece))
            present |= jnp.where(exists, jnp.int32(1 << i), 0)
        return TilePages(places, present)

    def is_whole(self, present: Array) -> Array:
        return present == (1 << self.pieces) - 1

    def is_present(self, present: Array, key: Array) -> Array:
        """Returns whether each `key` of a tile is on a page that exists."""
        return (lax.shift_right_logical(jnp.broadcast_to(present, key.shape), self._piece_of(key)) & 1) == 1

    def boxes(self, found: TilePages, pool: Ref, layer: Array, head: Index) -> list[Ref]:
        """Returns the pieces for TMA, from `[layers, pages, heads, rows, lanes]`."""
        return [pool.at[layer, page, head, pl.ds(row, self.piece)] for page, row in found.places]

    def boxes_in_table(self, found: TilePages, table: Ref, place_of: Callable[[Array], Array]) -> list[Ref]:
        """Returns the same from the pool as a table. `place_of` numbers a page in it."""
        firsts = (place_of(page) * self.page_rows + row for page, row in found.places)
        return [table.at[pl.ds(first, self.piece)] for first in firsts]

    def rows(self, found: TilePages, place_of: Callable[[Array], Array]) -> Array:
        """Returns each key's row in the pool as a table, in `PER_ROW`. `place_of` numbers a page in it."""
        key = plgpu.broadcasted_iota(jnp.int32, (64,), 0, layout=PER_ROW)
        rows = key & (self.piece - 1)
        for i, (page, first) in enumerate(found.places):
            rows = jnp.where(self._piece_of(key) == i, rows + (place_of(page) * self.page_rows + first), rows)
        return rows

    def _piece_of(self, key: Array) -> Array:
        return lax.shift_right_logical(key, jnp.int32(self.piece.bit_length() - 1))
