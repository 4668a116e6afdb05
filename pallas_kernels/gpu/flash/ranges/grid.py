"""The static sizes of a call: how its rows become units, and its positions slots."""

import dataclasses
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.config import setting
from jaxops._core.fused_pool import FusedLayout
from jaxops._core.pool import PageLayout
from jaxops._core.sizes import ceil_div, ceil_pow2, round_up
from jaxops.pallas_kernels.gpu.flash.geometry import TileGeometry
from jaxops.pallas_kernels.gpu.lib.pages import Paging
from jaxops.pallas_kernels.gpu.lib.scaled_table import gathered_lanes
from jaxops.pallas_kernels.gpu.lib.tiles import div, rem

# The most results of a unit that one warpgroup merges. A job can have over 100 parts, and for larger units
# reading them all through one multiprocessor would take longer than a launch.
_MERGED_BY_ONE = 16 * 128


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int = setting(128, (64, 128))
    stages: int = setting(4, (2, 3, 4))
    waves: int | None = setting(None, (1, 2, 4))
    """The waves of blocks when keys are split. The default is one."""
    overlap: int = setting(1, (0, 1))
    """Whether a warpgroup on Hopper starts a tile's products before it adds the values of the tile before."""
    cluster: int = setting(1, (1, 2))
    """The blocks on Hopper that share each tile by multicast, where a sequence has rows for several."""


def tiled_rows(rows: int) -> int:
    """Returns a page's rows as TMA can tile them: a page is a whole number of tiles, or a tile of pages."""
    return rows if rows % 128 == 0 else max(ceil_pow2(rows), 8)


def readable(layout: PageLayout) -> PageLayout:
    """Returns the layout in which the loops read these pages. The servers' pool is read as it is."""
    if isinstance(layout, FusedLayout):
        return layout
    return layout.padded(tiled_rows(layout.rows * layout.fold), gathered_lanes(layout, 32))


class Split(NamedTuple):
    """The blocks among which the keys are shared out, counted in teams."""

    across: int
    """The shares that give each multiprocessor one block."""
    deep: int
    """The blocks that each multiprocessor gets."""
    shares: int
    """Their product, or fewer if the page tables cannot hold a tile for each."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    geometry: TileGeometry
    warps: ModuleType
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
    team: int = 1
    """The units of a team. It divides `row_tiles`."""
    cluster: int = 1
    """The blocks that fetch together. It divides `team`, whose units then all go through the same tiles."""
    split: Split | None = None

    @property
    def row_tiles(self) -> int:
        return round_up(ceil_div(self.queries * self.ratio, self.tile_rows), self.cluster)

    @property
    def units(self) -> int:
        return self.sequences * self.row_tiles

    @property
    def teams(self) -> int:
        return self.units // self.team

    @property
    def jobs(self) -> int:
        return self.teams * self.heads

    @property
    def blocks(self) -> int:
        return (self.split.shares if self.split else self.jobs) * self.team

    @property
    def merges_in_last_block(self) -> bool:
        """Whether the block that ends a job's last part merges them all. Otherwise a second kernel does."""
        is_small = self.tile_rows * self.geometry.value_lanes <= _MERGED_BY_ONE
        return self.split is not None and is_small and self.cluster == 1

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

    def unit_and_head(self, job: Array, member: Array) -> tuple[Array, Array]:
        """Returns what one block of a job's team attends."""
        return div(job, self.heads) * self.team + member, rem(job, self.heads)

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
