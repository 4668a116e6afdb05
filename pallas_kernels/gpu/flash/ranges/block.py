"""What a block works on for one item: its rows, its tiles of keys and their pages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import ceil_div
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Grid
from jaxops.pallas_kernels.gpu.flash.ranges.splits import Item, span_of
from jaxops.pallas_kernels.gpu.lib.cluster import Cluster
from jaxops.pallas_kernels.gpu.lib.pages import TilePages
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Index, Ref, div

_NO_SLOT = 2**31 - 1


class Inputs(NamedTuple):
    q: Ref
    """The queries as a table of their 16-bit terms, `[terms, B * T * H, lanes]`."""
    pools: list[Ref]
    """The keys, and the values if they are stored apart. To gather, each is a table `[1, rows, lanes]`."""
    page_table: Ref
    layer: Ref | None
    """None if it is among the small arrays."""
    small: SmallArrays
    """`logit_scale`, `v_scale` and `sinks`, what `bounds` returns, any tree, and the merge's counters."""


def bounds(grid: Grid, start: Array, end: Array, unmasked_end: Array | None) -> dict[str, Array]:
    """Returns the `[B, T]` ranges in slots, and for each unit the slots that any row sees and that all do.

    A row that sees nothing does not count among all, since its results are replaced when they are stored.
    From `unmasked_end`, `[B]`, a tree hides more. A team's *span* holds the hulls of all its units.
    """
    start, end = grid.slot_of(start), grid.slot_of(end)
    starts, ends = (_by_unit(grid, x) for x in (start, end))
    hull_end = ends.max(2)
    common_end = jnp.where(ends > 0, ends, _NO_SLOT).min(2)
    if unmasked_end is not None:
        common_end = jnp.minimum(common_end, grid.slot_of(jnp.maximum(unmasked_end, 0))[:, None])
    earliest = jnp.where(ends > 0, starts, _NO_SLOT).min(2)
    found = {
        "start": start,
        "end": end,
        "hull_start": jnp.minimum(earliest, hull_end),
        "hull_end": hull_end,
        "common_start": starts.max(2),
        "common_end": common_end,
    }
    if grid.split or grid.cluster > 1:
        found["span_end"] = _by_team(grid, jnp.maximum, hull_end)
        found["span_start"] = jnp.minimum(_by_team(grid, jnp.minimum, earliest), found["span_end"])
    if grid.cluster > 1:
        found |= {f"hull_{x}": jnp.repeat(found[f"span_{x}"], grid.team, 1) for x in ("start", "end")}
    return found


def _by_team(grid: Grid, combine: Callable[[Array, Array], Array], x: Array) -> Array:
    """Combines the `[B, row_tiles]` entries of each team's units. A reduction could cost XLA a launch."""
    return functools.reduce(combine, [x[:, member :: grid.team] for member in range(grid.team)])


def _by_unit(grid: Grid, x: Array) -> Array:
    """Returns `[B, row_tiles, n]`, which holds the entry of each query of each unit, some of them twice."""
    if grid.row_tiles == 1 or grid.queries == 1:  # With no gather, XLA needs no launch for a decode step's.
        return jnp.broadcast_to(x[:, None], (len(x), grid.row_tiles, grid.queries))
    first_rows = grid.first_row(jnp.arange(grid.row_tiles, dtype=jnp.int32))[:, None]
    # Rows one query apart, and the last, meet every query of a unit.
    offsets = jnp.arange(ceil_div(grid.tile_rows, grid.ratio) + 1, dtype=jnp.int32)[None] * grid.ratio
    return x.at[:, div(first_rows + jnp.minimum(offsets, grid.tile_rows - 1), grid.ratio)].get(mode="clip")


@dataclasses.dataclass(frozen=True)
class BlockWork(KeySource):
    """A step counts tiles from the item's first. Their size is the grid's."""

    grid: Grid
    refs: Inputs
    item: Item
    cluster: Cluster
    kv_head: Array
    sequence: Array
    first_row: Array
    first_tile: Array
    num_tiles: Array
    hull: tuple[Array, Array]
    """The slots `[start, end)` that hold all that the unit's rows see. The others may be stale."""
    common: tuple[Array, Array]
    """The slots that each of its rows sees."""

    @classmethod
    def find(cls, grid: Grid, refs: Inputs, item: Item, cluster: Cluster) -> "BlockWork":
        unit, kv_head = grid.unit_and_head(item.job, item.member)
        hull, common = (
            (refs.small.read(f"{name}_start", unit), refs.small.read(f"{name}_end", unit))
            for name in ("hull", "common")
        )
        first_tile, num_tiles = grid.tiles_of(*hull)
        if item.part is not None:
            origin = span_of(grid, refs.small, item.job)[0]
            start, end = (jnp.clip(origin + x, first_tile, first_tile + num_tiles) for x in item.part.tiles)
            first_tile, num_tiles = start, end - start
        return cls(
            geometry=grid.geometry,
            grid=grid,
            refs=refs,
            item=item,
            cluster=cluster,
            kv_head=kv_head,
            sequence=div(unit, grid.row_tiles),
            first_row=grid.first_row(unit),
            first_tile=first_tile,
            num_tiles=num_tiles,
            hull=hull,
            common=common,
        )

    @property
    def stored(self) -> list[Ref]:
        return self.refs.pools

    @property
    def layer(self) -> Array:
        return self.refs.small.read("layer") if self.refs.layer is None else self.refs.layer[0]

    def tiles(self, size: int = TILE) -> Array:
        return self.num_tiles

    def first_slot(self, step: Index) -> Array:
        return (self.first_tile + step) * self.grid.paging.block_kv

    def look_up(self, step: Index) -> TilePages:
        paging = self.grid.paging
        last_entry = div(self.hull[1] - 1, paging.page_rows)
        return paging.look_up(self.refs.page_table.at[self.sequence], self.first_tile + step, last_entry)

    def live_keys(self, step: Index) -> tuple[Array, Array]:
        """Returns the hull, counted from this tile's start."""
        return self.hull[0] - self.first_slot(step), self.hull[1] - self.first_slot(step)

    def is_edge(self, step: Index, found: TilePages) -> Array:
        """Returns whether any key of a tile is not live."""
        start, end = self.live_keys(step)
        return (start > 0) | (end < self.grid.paging.block_kv) | ~self.grid.paging.is_whole(found.present)

    def is_live(self, step: Index, found: TilePages, key: Array) -> Array:
        start, end = self.live_keys(step)
        return (key >= start) & (key < end) & self.grid.paging.is_present(found.present, key)

    def boxes(self, found: TilePages, index: int) -> list[Ref]:
        return self.grid.paging.boxes(found, self.refs.pools[index], self.layer, self.kv_head)

    def place_of(self, page: Array) -> Array:
        """Numbers this head of a page among all in the pool."""
        return (self.layer * self.grid.paging.num_pages + page) * self.grid.heads + self.kv_head

    def load_slots(self, tile: Index, size: int = TILE) -> Array:
        """A slot is given as its row in the pool's table, or as -1 if it is not live."""
        paging = self.grid.paging
        found = self.look_up(tile)
        rows = paging.rows(found, self.place_of)
        key = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
        return jnp.where(self.is_live(tile, found, key), rows, -1)
