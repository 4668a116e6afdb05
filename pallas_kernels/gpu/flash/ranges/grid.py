"""The static sizes of a call: how its rows become units, and its positions slots."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxops._core.config import setting
from jaxops._core.fused_pool import FusedLayout
from jaxops._core.pool import PageLayout
from jaxops._core.sizes import ceil_div, ceil_pow2, round_up
from jaxops.pallas_kernels.gpu.flash.geometry import TileGeometry
from jaxops.pallas_kernels.gpu.lib.pages import Paging
from jaxops.pallas_kernels.gpu.lib.tiles import div, rem


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int = setting(128, (64, 128))
    stages: int = setting(4, (2, 3, 4))
    waves: int | None = setting(None, (1, 2, 4))
    """The waves of blocks when keys are split. The default is one, or two if the parts' sizes can differ."""
    overlap: int = setting(1, (0, 1))
    """Whether a warpgroup on Hopper starts a tile's products before it adds the values of the tile before."""


def tiled_rows(rows: int) -> int:
    """Returns a page's rows as TMA can tile them: a page is a whole number of tiles, or a tile of pages."""
    return rows if rows % 128 == 0 else max(ceil_pow2(rows), 8)


def readable(layout: PageLayout) -> PageLayout:
    """Returns the layout in which the loops read these pages. The servers' pool is read as it is."""
    if isinstance(layout, FusedLayout):
        return layout
    return layout.padded(tiled_rows(layout.rows * layout.fold), round_up(layout.head_dim, 32))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    geometry: TileGeometry
    paging: Paging
    page_size: int
    sequences: int
    queries: int
    heads: int
    """The key heads."""
    ratio: int
    """The number of consecutive rows that belong to one query."""
    tile_rows: int
    """The rows of a unit: 64 for each warpgroup that has rows of its own, or fewer in decode."""
    soft_cap: float | None = None
    has_tree: bool = False
    fused: tuple[FusedLayout, ...] = ()
    """The keys' layout and the values', if they lie in the servers' pool."""
    parts: int = 0
    """About how many parts the live keys of all units are cut into."""

    @property
    def split(self) -> bool:
        return self.parts > 1

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.queries * self.ratio, self.tile_rows)

    @property
    def units(self) -> int:
        return self.sequences * self.row_tiles

    @property
    def blocks(self) -> int:
        """Each unit's last part can be short."""
        return (self.units + self.parts - 1 if self.split else self.units) * self.heads

    @property
    def table_rows(self) -> int:
        return self.sequences * self.queries * self.heads * self.ratio

    @property
    def has_padded_pages(self) -> bool:
        return self.paging.page_rows != self.page_size

    def slot_of(self, position: Array) -> Array:
        if not self.has_padded_pages:
            return position
        return div(position, self.page_size) * self.paging.page_rows + rem(position, self.page_size)

    def tiles_of(self, start: Array, end: Array) -> tuple[Array, Array]:
        """Returns the first tile that holds any of the slots `[start, end)`, and how many do."""
        first = div(start, self.paging.block_kv)
        return first, div(end + (self.paging.block_kv - 1), self.paging.block_kv) - first

    def first_row(self, unit: Array) -> Array:
        """The last rows of a causal prefill have the most keys, so they come first."""
        return (self.row_tiles - 1 - rem(unit, self.row_tiles)) * self.tile_rows

    def query_of(self, sequence: Array, rows: Array) -> Array:
        """Returns where these rows' queries are among `[B * T]`. Padding gets the sequence's last."""
        return sequence * self.queries + jnp.minimum(div(rows, self.ratio), self.queries - 1)

    def places(self, sequence: Array, head: Array, rows: Array) -> Array:
        """Returns where these rows are among `[B * T * H]`, or -1 for padding."""
        query = div(rows, self.ratio)
        places = ((sequence * self.queries + query) * self.heads + head) * self.ratio + rem(rows, self.ratio)
        return jnp.where(query < self.queries, places, -1)
