"""The warpgroup of `hopper_tma` that fetches pages.

It hands the consumers 16-bit tiles in which every value row that is not a live token is zero: a masked
weight of 0 would not remove a stale NaN from a product. Most tiles go from TMA straight to the consumers.
Edge tiles, and all tiles of pages that need converting, pass through this warpgroup's registers.
In a cluster it fetches each tile together with the other block's producer.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import floor_pow2
from jaxops.pallas_kernels.gpu.flash.geometry import Stored
from jaxops.pallas_kernels.gpu.flash.ranges.block import BlockWork
from jaxops.pallas_kernels.gpu.flash.tma_plan import WIDEST_COPY, TmaPlan, shortest_band
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load
from jaxops.pallas_kernels.gpu.lib.pages import TilePages
from jaxops.pallas_kernels.gpu.lib.stages import Handoff
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, barriers, rem, shared, swizzled
from jaxops.pallas_kernels.gpu.lib.tma_pipeline import TmaRing


class PageRing(NamedTuple):
    """The buffers and barriers for keys, or for values."""

    tiles: Ref
    """The operands, `[stages, terms, block_kv, lanes]`."""
    handoff: Handoff
    raw: TmaRing | None
    """The tiles in the pages' type, if they need converting."""
    edge: Ref
    """Without `raw`, this barrier counts the TMAs of a tile that the producer must mend."""

    @classmethod
    def scratch(cls, plan: TmaPlan, stored: Stored, swizzle: int, pieces: int) -> "PageRing":
        operands = plan.operands
        tiles = (plan.operand_stages, operands.kv_terms, plan.block_kv, stored.lanes)
        raw = None
        if operands.staged:
            buffer = swizzled if stored.lanes > WIDEST_COPY else shared  # Swizzling cuts a row into boxes.
            raw = TmaRing.scratch(buffer((plan.stages, 1, plan.block_kv, stored.lanes), stored.dtype), pieces)
        handoff = Handoff.scratch(plan.operand_stages, plan.consumers, 1 if operands.staged else pieces)
        return cls(swizzled(tiles, operands.dtype, swizzle), handoff, raw, barriers(arrivals=pieces))

    def at(self, step: Array) -> Ref:
        return self.tiles.at[rem(step, self.handoff.stages)]


@dataclasses.dataclass(frozen=True)
class Producer:
    plan: TmaPlan
    work: BlockWork
    k: PageRing
    v: PageRing
    present_ref: Ref

    def run(self) -> None:
        if not self.plan.operands.staged:
            pl.loop(0, self.work.num_tiles)(self.pass_tile)
            return
        pl.loop(0, jnp.minimum(self.work.num_tiles, self.plan.stages))(self.fetch_raw)
        pl.loop(0, self.work.num_tiles)(self.convert_tile)

    def pass_tile(self, step: Array) -> None:
        """Fetches a tile that needs no conversion straight into the consumers' ring."""
        found, cluster = self.work.look_up(step), self.work.cluster
        self.k.handoff.wait_until_free(step)
        self.tell_present(step, found)
        cluster.meet(0)
        TmaRing(self.k.tiles, self.k.handoff.full).fetch(step, self.work.boxes(found, 0), among=cluster.axis)
        self.v.handoff.wait_until_free(step)
        cluster.meet(1)
        values = self.work.boxes(found, 1)
        is_edge = self.work.is_edge(step, found)
        straight = TmaRing(self.v.tiles, self.v.handoff.full)
        pl.when(~is_edge)(lambda: straight.fetch(step, values, among=cluster.axis))

        @pl.when(is_edge)
        def _() -> None:
            to_mend = TmaRing(self.v.tiles, self.v.edge)
            to_mend.fetch(step, values, among=cluster.axis)
            to_mend.wait(step)
            self.zero_dead_rows(step, found)
            plgpu.commit_smem()
            for _ in values:  # The barrier expects one arrival for each TMA.
                self.v.handoff.announce(step)

    def fetch_raw(self, step: Array) -> None:
        found = self.work.look_up(step)
        for index, ring in enumerate((self.k, self.v)):
            assert ring.raw is not None
            self.work.cluster.meet(index)
            ring.raw.fetch(step, self.work.boxes(found, index), among=self.work.cluster.axis)

    def convert_tile(self, step: Array) -> None:
        """Converts a fetched tile to 16-bit terms, and starts the fetch that reuses its buffer."""
        found = self.work.look_up(step)
        for ring in (self.k, self.v):
            assert ring.raw is not None
            ring.raw.wait(step)
            ring.handoff.wait_until_free(step)
            self.convert(ring, ring.raw.at(step), step)
            if ring is self.k:
                self.tell_present(step, found)
            else:
                pl.when(self.work.is_edge(step, found))(lambda: self.zero_dead_rows(step, found))
            plgpu.commit_smem()  # Orders the writes before wgmma, and the reads before the next TMA.
            ring.handoff.announce(step)
        ahead = step + self.plan.stages
        pl.when(ahead < self.work.num_tiles)(lambda: self.fetch_raw(ahead))

    def tell_present(self, step: Array, found: TilePages) -> None:
        self.present_ref[rem(step, self.plan.operand_stages)] = found.present

    def for_bands(self, ring: PageRing, body: Callable[[Index, int, RegisterLayout], None]) -> None:
        """Calls `body(first_row, rows, layout)` on bands of a tile that fit this warpgroup's registers."""
        lanes = ring.tiles.shape[-1]
        operands = self.plan.operands
        swizzle = self.plan.swizzles[ring is self.v]
        rows = min(floor_pow2((4096 if operands.staged else 2048) // lanes), self.plan.block_kv)
        rows = max(rows, shortest_band(lanes, swizzle))
        layout = plgpu.Layout.SMEM_GMEM_COPY((rows, lanes), operands.dtype, swizzle=swizzle)
        pl.loop(0, self.plan.block_kv // rows)(lambda band: body(band * rows, rows, layout))

    def convert(self, ring: PageRing, raw: Ref, step: Array) -> None:
        operands = self.plan.operands
        tile = ring.at(step)

        def convert_band(first: Index, rows: int, layout: RegisterLayout) -> None:
            values = load(raw.at[0, pl.ds(first, rows)], layout)
            for term, part in enumerate(operands.split(values, operands.kv_terms)):
                tile[term, pl.ds(first, rows)] = part

        self.for_bands(ring, convert_band)

    def zero_dead_rows(self, step: Array, found: TilePages) -> None:
        tile = self.v.at(step)

        def zero_band(first: Index, rows: int, layout: RegisterLayout) -> None:
            key = first + plgpu.broadcasted_iota(jnp.int32, (rows, tile.shape[2]), 0, layout=layout)
            is_live = self.work.is_live(step, found, key)
            for term in range(self.plan.operands.kv_terms):
                band = tile.at[term, pl.ds(first, rows)]
                values = plgpu.load(band, layout=layout)
                band[...] = jnp.where(is_live, values, jnp.zeros_like(values))

        self.for_bands(self.v, zero_band)
