"""A unit's view of lists whose entries are pieces of blocks. `piece_lists` makes those."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.common.bits import WORD
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout
from jaxops.pallas_kernels.gpu.lib.tiles import PER_COLUMN, PER_ROW, Index, Ref, broadcast_along, div, rem
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, Tables, UnitWork


def unit_work(geometry: SparseGeometry, tables: Tables, lists: Lists, item: Array) -> UnitWork:
    """Returns the view that suits the geometry's lists."""
    kind = UnitWork if geometry.piece == 1 else PieceWork if geometry.sharers == 1 else SharedWork
    return kind(geometry, tables, lists, item)


def _log2(n: int) -> int:
    return n.bit_length() - 1


@dataclasses.dataclass(frozen=True)
class PieceWork(UnitWork):
    @property
    def place(self) -> tuple[Array, Array, Array]:
        """The GPU finishes one key head before the next, so that L2 has to hold only that one's keys."""
        num_queries, parts = self.lists.rows.shape[:2]
        head_tiles = self.geometry.head_tiles
        per_group = num_queries * parts * head_tiles
        in_group = div(rem(self.item, per_group), head_tiles)
        unit = div(self.item, per_group) * head_tiles + rem(self.item, head_tiles)
        return div(in_group, parts), rem(in_group, parts), unit

    @property
    def filled(self) -> Ref:
        assert self.lists.filled is not None
        return self.lists.filled.at[self.list_place]

    def load_slots(self, tile: Index, size: int = TILE, layout: RegisterLayout = PER_ROW) -> Array:
        """In `PER_COLUMN`, which only masks, a filled slot has 0 in place of its row."""
        piece = self.geometry.piece
        rows = self.lists.rows.at[self.list_place]
        words = self.filled
        first = jnp.minimum(tile, words.shape[0] * WORD // size - 1) * size
        slot = plgpu.broadcasted_iota(jnp.int32, (TILE if layout is PER_ROW else size,), 0, layout=layout)
        slot &= size - 1
        word = words[div(first, WORD)]
        if size > WORD:
            word ^= (word ^ words[div(first, WORD) + 1]) & -(slot >> _log2(WORD))
        slot += first
        if_empty = ((word >> (slot & (WORD - 1))) & 1) - 1
        if layout is PER_COLUMN:
            return if_empty
        if piece >= size:
            start = rows[div(first, piece)]
        else:
            start = self.threads.gather(rows, slot >> _log2(piece), layout)
        return (start + (slot & (piece - 1)) * self.geometry.token_stride) | if_empty

    def is_full(self, tile: Array) -> Array:
        words = self.filled
        return (words[2 * tile] & words[2 * tile + 1]) == -1

    def first_rows(self, tile: Array) -> list[Array]:
        """Returns the first row of each piece of a tile that `is_full`."""
        count = TILE // self.geometry.piece
        rows = self.lists.rows.at[self.list_place]
        origin = self.lists.origin[1] + self.group * self.geometry.group_stride
        return [rows[tile * count + i] + origin for i in range(count)]


@dataclasses.dataclass(frozen=True)
class SharedWork(PieceWork):
    """The unit's heads are those of its first query, then those of the second, and so on."""

    @property
    def heads_place(self) -> Index:
        return 0

    def _sharers(self, layout: RegisterLayout) -> tuple[Array, Array]:
        """Returns the number in the unit of each of 64 heads, and that of its query."""
        head = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=layout)
        return head, jnp.minimum(div(head, self.geometry.spec.ratio), self.geometry.sharers)

    def heads(self, layout: RegisterLayout) -> tuple[Array, Array]:
        spec = self.geometry.spec
        head, sharer = self._sharers(layout)
        return head + (sharer * (spec.groups - 1) + self.group) * spec.ratio, sharer < self.geometry.sharers

    def owns(self, tile: Index, layout: RegisterLayout) -> Array:
        """Returns 1 for each head whose query chose this tile, and 0 for the others."""
        assert self.lists.owners is not None
        return (self.lists.owners[(*self.list_place, tile)] >> self._sharers(layout)[1]) & 1

    def for_owners(self, tile: Index, x: Array, others: float, heads_axis: int = 0) -> Array:
        owns = self.owns(tile, PER_COLUMN if heads_axis else PER_ROW)
        return jnp.where(broadcast_along(owns, x.shape, heads_axis) > 0, x, others)
