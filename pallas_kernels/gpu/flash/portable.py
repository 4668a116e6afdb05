"""The forward loop for any GPU from Ampere on, after FlashAttention-2 (arXiv:2307.08691).

A block is one warpgroup, which gathers its own keys with `cp.async` and multiplies with `mma`. Values wider
than 256 take a second one, which reads the same tiles and finds the logits again for itself. An empty slot
is fetched as zeros, since a masked weight of 0 would not remove a stale NaN from a product.
"""

import dataclasses
import functools
from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.flash.geometry import TILE, WIDEST, TileGeometry
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource, Mask, QueryRows, add_values
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tile_ring import RingBuffers, RingShape, TileRing
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, barriers, zeros

MOST_STAGES = 3


class Scratch(NamedTuple):
    q: Ref
    ring: RingBuffers
    barriers: list[Ref]


class Ring(Protocol):
    """As `TileRing`."""

    def start(self) -> None: ...
    def take(self, tile: Array, index: int) -> Ref: ...
    def end(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class PortableForward:
    geometry: TileGeometry
    ring: RingShape
    other_bytes: int
    """The shared memory beside the ring."""

    @classmethod
    def choose(
        cls, geometry: TileGeometry, other_bytes: int = 0, tallest: int = TILE, stages: int = MOST_STAGES
    ) -> Self | None:
        """Returns None if no tile fits beside `other_bytes` of shared memory."""
        if geometry.value_lanes >= WIDEST:  # Beside that output there are no registers for 64 slots' logits.
            tallest = min(tallest, 32)
        other_bytes += geometry.query_bytes
        heights = [n for n in (64, 32, 16) if n <= tallest]
        ring = RingShape.choose(geometry.operands, geometry.stored, other_bytes, stages, heights)
        return None if ring is None else cls(geometry, ring, other_bytes)

    @property
    def block_kv(self) -> int:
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
        return Scratch(q, self.ring.scratch(), [barriers(arrivals=self.warpgroups)])

    def run(self, rows: QueryRows[Mask], scratch: Scratch) -> None:
        if self.warpgroups == 1:
            self._attend(rows, scratch, 0)
            return
        for index in range(self.warpgroups):
            pl.when(lax.axis_index("warpgroup") == index)(
                functools.partial(self._attend, rows, scratch, index)
            )

    def open_ring(self, source: KeySource, scratch: Scratch, index: int, tiles: Array) -> Ring:
        def rows_of(tile: Array) -> Array:
            return source.rows_of(source.load_slots(tile, self.block_kv))

        def meet() -> None:
            source.meet(scratch.barriers[0], self.warpgroups)

        copies = CopyRing(source.operands, self.ring.steps, meet, fetches=index == 0)
        return TileRing(self.ring, scratch.ring, source.stored, rows_of, tiles, copies)

    def finish(self, softmax: Softmax, out: Array, scratch: Scratch) -> tuple[Softmax, Array]:
        """Returns the rows' sums, given the loop's."""
        return softmax, out

    def _attend(self, rows: QueryRows[Mask], scratch: Scratch, index: int) -> None:
        """Runs one warpgroup, which owns some channels of the output. The first also fetches."""
        operands = self.geometry.operands
        columns = slice(index * WIDEST, min((index + 1) * WIDEST, self.geometry.value_lanes))
        tiles = rows.source.tiles(self.block_kv)
        ring = self.open_ring(rows.source, scratch, index, tiles)

        if index == 0:
            rows.fetch_queries(scratch.q)
        if operands.fits_queries:  # They are converted while the first tiles are on their way.
            operands.threads.end_group_of_fetches()
        ring.start()
        if operands.fits_queries:
            operands.wait_for_fetches(but_groups=self.ring.steps - 1)
        q_scale = operands.fit_queries(scratch.q)

        def step(tile: Array, state: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            softmax, out = state
            mask = rows.look_up(tile, self.block_kv)
            keys = ring.take(tile, 0)
            products = operands.multiply(terms_of(scratch.q), terms_of(keys, transposed=True))
            scored = rows.add_products(softmax, products, tile, mask, q_scale)
            weights = operands.split(scored.weights, operands.q_terms)
            values = ring.take(tile, 1) if len(self.geometry.stored) == 2 else keys
            return scored.softmax, add_values(operands, out, scored, weights, terms_of(values, columns))

        start = (rows.start(), zeros(TILE, columns.stop - columns.start))
        softmax, out = lax.fori_loop(jnp.int32(0), tiles, step, start)
        ring.end()
        softmax, out = self.finish(softmax, out, scratch)
        rows.write(out, rows.normalizer(softmax), columns)
        if index == 0:
            rows.write_lse(softmax)
