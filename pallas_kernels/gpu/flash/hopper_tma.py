"""The forward loop for Hopper on whole pages, with the warp roles of FlashAttention-3 (arXiv:2407.08608).

A producer warpgroup streams pages into a ring in shared memory with TMA, and one or two consumers run the
online softmax with wgmma.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.flash.ranges.rows import RangeRows
from jaxops.pallas_kernels.gpu.flash.tma_consumer import Consumer
from jaxops.pallas_kernels.gpu.flash.tma_plan import TmaPlan
from jaxops.pallas_kernels.gpu.flash.tma_producer import PageRing, Producer
from jaxops.pallas_kernels.gpu.lib.stages import run_roles
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, barriers, shared, unhoistable


class Scratch(NamedTuple):
    q: Ref
    k: PageRing
    v: PageRing
    present: Ref
    """Each stage's `TilePages.present`, which the consumers read with its keys."""
    turn: Ref

    def for_item(self, job: Array) -> "Scratch":
        """The same buffers, whose descriptors cannot be made before the loop over a block's items."""
        k, v = (ring._replace(tiles=unhoistable(ring.tiles, job)) for ring in (self.k, self.v))
        return self._replace(q=unhoistable(self.q, job), k=k, v=v)


@dataclasses.dataclass(frozen=True)
class TmaForward(TmaPlan):
    def scratch(self, pieces: int) -> Scratch:
        geometry = self.geometry
        k, v = (PageRing.scratch(self, *x, pieces) for x in zip(geometry.stored, self.swizzles, strict=True))
        q = geometry.buffer(self.consumers, self.operands.q_terms, geometry.lanes)
        return Scratch(q, k, v, shared((round_up(self.operand_stages, 4),), jnp.int32), barriers(2))

    def run(self, for_each: Callable[[Index, Callable[[RangeRows], None]], None], scratch: Scratch) -> None:
        """Given a consumer, `for_each` is a `ForEachRows` of that consumer's rows."""

        def produce(rows: RangeRows) -> None:
            Producer(self, rows.work, scratch.k, scratch.v, scratch.present).run()

        def consume(index: Array, rows: RangeRows) -> None:
            own = scratch.for_item(rows.work.item.job) if rows.work.grid.split else scratch
            q = own.q.at[index]
            rows.fetch_queries(q)
            self.operands.wait_for_fetches()
            q_scale = self.operands.fit_queries(q)
            out, softmax = Consumer(self, rows, index, q, q_scale, *own[1:]).run()
            rows.write(out, rows.normalizer(softmax), slice(0, self.geometry.value_lanes))
            rows.write_lse(softmax)

        # A producer that converts pages needs 56 registers, and one that only starts TMAs 40.
        run_roles(
            self.consumers,
            112 if self.operands.staged else 128,
            lambda: for_each(0, produce),
            lambda index: for_each(index, functools.partial(consume, index)),
        )
