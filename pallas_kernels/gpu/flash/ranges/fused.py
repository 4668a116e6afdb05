"""The servers' fused pool as a source of keys. `jaxops._core.fused_pool` describes it.

A head's keys are some columns of each token's row. TMA copies them as a box, if it can tile the pages. In
every other case each slot looks up its own page, so a page may have any size down to one token.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.fused_pool import FusedLayout
from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.ranges.block import BlockWork
from jaxops.pallas_kernels.gpu.lib.pages import TilePages
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Index, Ref, div, rem


def _channels(layout: FusedLayout, start: Index = 0) -> pl.Slice:
    """Returns the columns to read of a head that begins at `start`. Most of its padding is left out."""
    return pl.ds(start + layout.first_lane, round_up(layout.head_dim, 32))


class FusedPages(BlockWork):
    """For TMA. Each pool is `[pages, page_size, columns]`."""

    def boxes(self, found: TilePages, index: int) -> list[Ref]:
        layout, pool = self.grid.fused[index], self.refs.pools[index]
        columns = _channels(layout, self.kv_head * layout.lanes)
        piece = self.grid.paging.piece
        return [pool.at[page, pl.ds(row, piece), columns] for page, row in found.places]


class FusedTokens(BlockWork):
    """For a gather. Each pool is a table with a row for each head of each token.

    The grid's pages are its tiles, and the masks take all of them to be present.
    """

    @property
    def stored(self) -> list[Ref]:
        return [
            x.at[:, :, _channels(layout)] for x, layout in zip(self.refs.pools, self.grid.fused, strict=True)
        ]

    def look_up(self, step: Index) -> TilePages:
        return TilePages(places=[], present=jnp.int32(1))

    def load_slots(self, tile: Index, size: int = TILE) -> Array:
        layout, pages, table = self.grid.fused[0], self.grid.paging.num_pages, self.refs.page_table
        position = self.first_slot(tile) + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
        is_live = (position >= self.hull[0]) & (position < self.hull[1])
        entry = self.sequence * table.shape[1] + div(position, layout.page_size)
        page = self.threads.gather(table, entry, PER_ROW, is_live)
        token = page * layout.page_size + rem(position, layout.page_size)
        rows = token * (self.grid.heads + layout.spare_heads) + self.kv_head
        return jnp.where(is_live & (page >= 0) & (page < pages), rows, -1)
