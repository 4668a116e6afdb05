"""The kernel of sparse attention's forward pass for any GPU from Ampere on.

A block is one warpgroup, which gathers its own keys with `cp.async` and multiplies with `mma`. Values wider
than 256 take a second one, which reads the same tiles and finds the logits again for itself.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingBuffers, RingShape, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, zeros
from jaxops.pallas_kernels.gpu.sparse.geometry import TILE, SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.walk import WIDEST, Attender, Walk

MOST_STAGES = 3


class Scratch(NamedTuple):
    q: Ref
    ring: RingBuffers
    barriers: Any


def query_bytes(geometry: SparseGeometry) -> int:
    return 2 * geometry.operands.q_terms * TILE * geometry.lanes


@dataclasses.dataclass(frozen=True)
class PortableForward:
    geometry: SparseGeometry
    ring: RingShape
    other_bytes: int
    """The shared memory beside the ring."""

    @classmethod
    def choose(cls, geometry: SparseGeometry, other_bytes: int) -> "PortableForward | None":
        spec = geometry.spec
        stored = zip(geometry.stored_lanes, (spec.k_dtype, spec.v_dtype or spec.k_dtype), strict=False)
        # Beside the widest output, a warpgroup has no registers for the logits of 64 slots.
        heights = (64, 32, 16) if geometry.value_lanes < WIDEST else (32, 16)
        other_bytes += query_bytes(geometry)
        ring = RingShape.choose(geometry.operands, stored, other_bytes, MOST_STAGES, heights)
        return None if ring is None else cls(geometry, ring, other_bytes)

    @property
    def tile_slots(self) -> int:
        return self.ring.rows

    @property
    def warpgroups(self) -> int:
        return pl.cdiv(self.geometry.value_lanes, WIDEST)

    @property
    def resident_blocks(self) -> int:
        smem_bytes = self.other_bytes + self.ring.smem_bytes
        return self.geometry.operands.card.resident_blocks(smem_bytes) if self.warpgroups == 1 else 1

    def scratch(self) -> Scratch:
        q = self.geometry.buffer(self.geometry.operands.q_terms, self.geometry.lanes)
        return Scratch(q, self.ring.scratch(), plgpu.Barrier(num_arrivals=self.warpgroups))

    def run(self, unit: Attender, scratch: Scratch) -> None:
        for index in range(self.warpgroups):
            attend = functools.partial(self._attend, unit, scratch, index)
            pl.when(lax.axis_index("warpgroup") == index)(attend)

    def open_ring(self, work: Walk, scratch: Scratch, index: int, tiles: Array) -> TileRing:
        def rows_of(tile: Array) -> Array:
            return work.rows_of(work.load_slots(tile, self.ring.rows))

        def meet() -> None:
            work.meet(scratch.barriers, self.warpgroups)

        return TileRing(self.ring, scratch.ring, work.stored, rows_of, tiles, meet, fetches=index == 0)

    def _attend(self, unit: Attender, scratch: Scratch, index: int) -> None:
        """Runs one warpgroup, which owns some channels of the output. The first also fetches."""
        work = unit.walk
        size = self.ring.rows
        columns = slice(index * WIDEST, min((index + 1) * WIDEST, self.geometry.value_lanes))
        tiles = work.tiles(size)
        ring = self.open_ring(work, scratch, index, tiles)

        def step(tile: Array, state: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            softmax, out = state
            found = unit.look_up(tile, size)
            keys = ring.take(tile, 0)
            products = work.operands.multiply(terms_of(scratch.q), terms_of(keys, transposed=True))
            softmax, rescale, weights = unit.add_products(softmax, products, tile, found, 1.0)
            terms = work.operands.split(weights, work.operands.q_terms)
            values = ring.take(tile, 1) if len(ring.sources) == 2 else keys
            return softmax, unit.add_values(out, rescale, terms, values, columns)

        if index == 0:
            unit.fetch_queries(scratch.q)
        ring.start()
        start = (unit.start(), zeros(TILE, columns.stop - columns.start))
        softmax, out = lax.fori_loop(jnp.int32(0), tiles, step, start)
        ring.end()
        unit.write(out, unit.normalizer(softmax), columns)
        if index == 0:
            unit.write_lse(softmax)
