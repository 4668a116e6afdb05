"""Neighbouring blocks on Hopper that need the same tiles, and have TMA read each from L2 once for both.

Each block asks for half of a box, and that half lands in both blocks' shared memory, at the same place, and
counts on both their barriers. So neither may ask before the other's stage is free too.
"""

from typing import NamedTuple, cast

from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib import threads
from jaxops.pallas_kernels.gpu.lib.launch import CLUSTER_AXIS
from jaxops.pallas_kernels.gpu.lib.tiles import Ref


class Cluster(NamedTuple):
    """Its blocks must fetch the same boxes in the same order. With no barriers, a block is on its own."""

    ready: Ref | None = None

    @classmethod
    def scratch(cls, blocks: int) -> "Cluster":
        if blocks == 1:
            return cls()
        return cls(cast(Ref, plgpu.ClusterBarrier(collective_axes=(CLUSTER_AXIS,), num_barriers=2)))

    @property
    def axis(self) -> str | None:
        """Names the blocks for a copy."""
        return None if self.ready is None else CLUSTER_AXIS

    def meet(self, turn: int) -> None:
        """Waits for the warpgroup that fetches in each block.

        `turn` must go 0, 1, 0, 1. On one barrier, a block could arrive twice before the other has seen it
        once.
        """
        if self.ready is not None:
            threads.sync()  # One thread arrives for all four warps.
            plgpu.barrier_arrive(self.ready.at[turn])
            plgpu.barrier_wait(self.ready.at[turn])
