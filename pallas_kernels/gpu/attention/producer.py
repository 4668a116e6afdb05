"""The warpgroup of Hopper's paged attention kernel that fetches pages.

It hands the consumers 16-bit tiles in which every value row that is not a live token is zero: a masked
weight of 0 would not remove a stale NaN from a product. Most tiles go from TMA straight to the consumers.
Edge tiles, and all tiles of pages that need converting, pass through this warpgroup's registers.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.pool import PageLayout
from jaxops._core.sizes import floor_pow2
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, Lookup, is_present
from jaxops.pallas_kernels.gpu.attention.plan import WIDEST_COPY, AttentionTiling, shortest_band
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, rem, swizzled


class PageRing(NamedTuple):
    """The buffers and barriers for keys, or for values."""

    tiles: Ref
    """The operands, `[stages, terms, block_kv, lanes]`."""
    full: Ref
    """The producer arrives here when a stage can be read."""
    free: Ref
    """The consumers arrive here when a stage can be overwritten."""
    landed: Ref
    """This barrier counts the TMAs that the producer itself waits for."""
    raw: Ref
    """The tiles in the pages' type, `[stages, block_kv, lanes]`, or None if they need no conversion."""

    @classmethod
    def scratch(cls, tiling: AttentionTiling, layout: PageLayout, swizzle: int) -> "PageRing":
        operands = tiling.operands
        stages = tiling.operand_stages
        raw = swizzled if layout.lanes > WIDEST_COPY else plgpu.SMEM  # Swizzling cuts a row into pieces.
        return cls(
            swizzled((stages, operands.kv_terms, tiling.block_kv, layout.lanes), operands.dtype, swizzle),
            plgpu.Barrier(num_arrivals=1 if operands.staged else tiling.pieces, num_barriers=stages),
            plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=stages),
            plgpu.Barrier(num_arrivals=tiling.pieces, num_barriers=tiling.stages),
            raw((tiling.stages, tiling.block_kv, layout.lanes), layout.dtype) if operands.staged else None,
        )


@dataclasses.dataclass(frozen=True)
class Producer:
    work: BlockWork
    layer: Array
    k: PageRing
    v: PageRing
    present_ref: Ref
    """Each stage's `Lookup.present`, which the consumers read with its key tile."""

    @property
    def tiling(self) -> AttentionTiling:
        return self.work.geometry.tiling

    def run(self) -> None:
        if not self.tiling.operands.staged:
            pl.loop(0, self.work.num_tiles)(self.pass_tile)
            return
        pl.loop(0, jnp.minimum(self.work.num_tiles, self.tiling.stages))(self.fetch_raw)
        pl.loop(0, self.work.num_tiles)(self.convert_tile)

    def pass_tile(self, step: Array) -> None:
        """Fetches a tile that needs no conversion straight into the consumers' ring."""
        slot = rem(step, self.tiling.stages)
        lookup = self.work.look_up(step)
        self.wait_until_free(self.k, step)
        self.present_ref[slot] = lookup.present
        self.fetch(self.work.refs.k, lookup, self.k.tiles.at[slot, 0], self.k.full.at[slot])
        self.wait_until_free(self.v, step)
        tile = self.v.tiles.at[slot, 0]
        edge = self.is_edge(step, lookup)
        pl.when(~edge)(lambda: self.fetch(self.work.refs.v, lookup, tile, self.v.full.at[slot]))

        @pl.when(edge)
        def _() -> None:
            self.fetch(self.work.refs.v, lookup, tile, self.v.landed.at[0])
            plgpu.barrier_wait(self.v.landed.at[0])
            self.zero_dead_rows(step, lookup, slot)
            plgpu.commit_smem()
            for _ in lookup.places:  # The barrier expects one arrival for each TMA.
                plgpu.barrier_arrive(self.v.full.at[slot])

    def fetch_raw(self, step: Array) -> None:
        slot = rem(step, self.tiling.stages)
        lookup = self.work.look_up(step)
        for ring, pages in ((self.k, self.work.refs.k), (self.v, self.work.refs.v)):
            self.fetch(pages, lookup, ring.raw.at[slot], ring.landed.at[slot])

    def convert_tile(self, step: Array) -> None:
        """Converts a fetched tile to 16-bit terms, and starts the fetch that reuses its buffer."""
        raw_slot = rem(step, self.tiling.stages)
        slot = rem(step, self.tiling.operand_stages)
        lookup = self.work.look_up(step)
        for ring in (self.k, self.v):
            plgpu.barrier_wait(ring.landed.at[raw_slot])
            self.wait_until_free(ring, step)
            self.convert(ring, raw_slot, slot)
            if ring is self.k:
                self.present_ref[slot] = lookup.present
            else:
                pl.when(self.is_edge(step, lookup))(lambda: self.zero_dead_rows(step, lookup, slot))
            plgpu.commit_smem()  # Orders the writes before wgmma, and the reads before the next TMA.
            plgpu.barrier_arrive(ring.full.at[slot])
        ahead = step + self.tiling.stages
        pl.when(ahead < self.work.num_tiles)(lambda: self.fetch_raw(ahead))

    def fetch(self, pages: Ref, lookup: Lookup, tile: Ref, barrier: Ref) -> None:
        size = self.tiling.piece
        for i, (page, row) in enumerate(lookup.places):
            source = pages.at[self.layer, page, self.work.kv_head, pl.ds(row, size)]
            plgpu.copy_gmem_to_smem(source, tile.at[pl.ds(i * size, size)], barrier)

    def wait_until_free(self, ring: PageRing, step: Array) -> None:
        stages = self.tiling.operand_stages
        pl.when(step >= stages)(lambda: plgpu.barrier_wait(ring.free.at[rem(step, stages)]))

    def is_edge(self, step: Array, lookup: Lookup) -> Array:
        start, end = self.work.live_keys(step)
        return (start > 0) | (end < self.tiling.block_kv) | (lookup.present != (1 << self.tiling.pieces) - 1)

    def for_bands(self, ring: PageRing, body: Callable[[Index, int, RegisterLayout], None]) -> None:
        """Calls `body(first_row, rows, layout)` on bands of a tile that fit this warpgroup's registers."""
        lanes = ring.tiles.shape[-1]
        operands = self.tiling.operands
        swizzle = self.tiling.k_swizzle if ring is self.k else self.tiling.v_swizzle
        rows = min(floor_pow2((4096 if operands.staged else 2048) // lanes), self.tiling.block_kv)
        rows = max(rows, shortest_band(lanes, swizzle))
        layout = plgpu.Layout.SMEM_GMEM_COPY((rows, lanes), operands.dtype, swizzle=swizzle)
        pl.loop(0, self.tiling.block_kv // rows)(lambda band: body(band * rows, rows, layout))

    def convert(self, ring: PageRing, raw_slot: Array, slot: Array) -> None:
        operands = self.tiling.operands

        def convert_band(first: Index, rows: int, layout: RegisterLayout) -> None:
            raw = load(ring.raw.at[raw_slot, pl.ds(first, rows)], layout)
            for term, values in enumerate(operands.split(raw, operands.kv_terms)):
                ring.tiles[slot, term, pl.ds(first, rows)] = values

        self.for_bands(ring, convert_band)

    def zero_dead_rows(self, step: Array, lookup: Lookup, slot: Array) -> None:
        start, end = self.work.live_keys(step)

        def zero_band(first: Index, rows: int, layout: RegisterLayout) -> None:
            key = first + plgpu.broadcasted_iota(jnp.int32, (rows, self.tiling.v.lanes), 0, layout=layout)
            live = (key >= start) & (key < end) & is_present(lookup.present, key, self.tiling)
            for term in range(self.tiling.operands.kv_terms):
                band = self.v.tiles.at[slot, term, pl.ds(first, rows)]
                values = plgpu.load(band, layout=layout)
                band[...] = jnp.where(live, values, jnp.zeros_like(values))

        self.for_bands(self.v, zero_band)
