"""The forward loop for Hopper on whole pages, with the warp roles of FlashAttention-3 (arXiv:2407.08608).

A producer warpgroup streams pages into a ring in shared memory with TMA, and one or two consumers run the
online softmax with wgmma.
"""

import dataclasses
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
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, barriers, shared


class Scratch(NamedTuple):
    q: Ref
    k: PageRing
    v: PageRing
    present: Ref
    """Each stage's `TilePages.present`, which the consumers read with its keys."""
    turn: Ref


@dataclasses.dataclass(frozen=True)
class TmaForward(TmaPlan):
    def scratch(self, pieces: int) -> Scratch:
        geometry = self.geometry
        k, v = (PageRing.scratch(self, *x, pieces) for x in zip(geometry.stored, self.swizzles, strict=True))
        q = geometry.buffer(self.consumers, self.operands.q_terms, geometry.lanes)
        return Scratch(q, k, v, shared((round_up(self.operand_stages, 4),), jnp.int32), barriers(2))

    def run(self, find_rows: Callable[[Index], RangeRows], scratch: Scratch) -> None:
        """`find_rows` gives those of one consumer."""

        def produce() -> None:
            Producer(self, find_rows(0).work, scratch.k, scratch.v, scratch.present).run()

        def consume(index: Array) -> None:
            rows = find_rows(index)
            q = scratch.q.at[index]
            rows.fetch_queries(q)
            self.operands.wait_for_fetches()
            q_scale = self.operands.fit_queries(q)
            out, softmax = Consumer(self, rows, index, q, q_scale, *scratch[1:]).run()
            rows.write(out, rows.normalizer(softmax), slice(0, self.geometry.value_lanes))
            rows.write_lse(softmax)

        # A producer that converts pages needs 56 registers, and one that only starts TMAs 40.
        run_roles(self.consumers, 112 if self.operands.staged else 128, produce, consume)
