"""The gathering loop on latent pages, for blocks that share their tiles in a cluster.

With 128 heads two blocks read every key, and L2 bounds them. Only TMA can multicast, so here whole tiles come
by TMA. An edge tile is still gathered by each block, which puts zeros in the place of its dead rows.
"""

import dataclasses
from typing import Self, cast

from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.flash.gatherer import GatherRing
from jaxops.pallas_kernels.gpu.flash.hopper_gather import GatherForward, Scratch
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource
from jaxops.pallas_kernels.gpu.flash.ranges.block import BlockWork
from jaxops.pallas_kernels.gpu.lib.stages import Handoff
from jaxops.pallas_kernels.gpu.lib.tma_pipeline import TmaRing


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentForward(GatherForward):
    """The pages must have the operands' type, and rows as long as a tile's."""

    pieces: int

    @classmethod
    def instead_of(cls, gathering: GatherForward, pieces: int) -> Self:
        """A box must land in one run of shared memory, so a stage cannot come in halves."""
        return cls(**vars(dataclasses.replace(gathering, parts=1)), pieces=pieces)

    def scratch(self) -> Scratch:
        ring, handover = super().scratch()
        handoff = Handoff.scratch(self.stages, self.helpers or 1, arrivals=self.pieces)
        return Scratch(ring._replace(handoffs=[handoff]), handover)

    def gather(self, source: KeySource, ring: GatherRing) -> None:
        work, (handoff,) = cast(BlockWork, source), ring.handoffs
        paging = work.grid.paging

        @pl.loop(0, work.num_tiles)
        def _(step: Array) -> None:
            found = work.look_up(step)
            handoff.wait_until_free(step)

            def by_tma() -> None:
                boxes = paging.boxes_in_table(found, work.refs.pools[0].at[0], work.place_of)
                work.cluster.meet(0)
                TmaRing(ring.tiles[0], handoff.full).fetch(step, boxes, among=work.cluster.axis)
                work.cluster.meet(1)

            def by_rows() -> None:
                work.fetch_slots(work.load_slots(step), ring.at(step))
                work.operands.wait_for_fetches()
                for _ in range(self.pieces):  # The barrier expects one arrival for each TMA.
                    handoff.announce(step)

            lax.cond(work.is_edge(step, found), by_rows, by_tma)
