"""Lets two warpgroups on the same rows do one of a step's two products each, and swap what they find."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, Ref, barriers, swizzled
from jaxops.pallas_kernels.gpu.range_attention.plan import ROWS, PassPlan


class Exchange(NamedTuple):
    buffers: list[Ref]
    """One for each warpgroup to write, `[64, height]`."""
    written: Ref
    read: Ref

    @classmethod
    def scratch(cls, plan: PassPlan) -> "Exchange":
        buffers = [swizzled((ROWS, plan.height), dtype) for dtype in plan.exchanged]
        return cls(buffers, barriers(arrivals=2), barriers(arrivals=2))

    def swap(self, index: int, own: Array, step: Array, num_steps: Array) -> list[Array]:
        """Returns both warpgroups' values as float32. Each gets the same, rounded as they were stored."""
        own = own.astype(self.buffers[index].dtype)
        pl.when(step > 0)(lambda: plgpu.barrier_wait(self.read))
        self.buffers[index][...] = own
        plgpu.barrier_arrive(self.written)
        plgpu.barrier_wait(self.written)
        both = [plgpu.load(buffer, layout=MATRIX).astype(jnp.float32) for buffer in self.buffers]
        pl.when(step + 1 < num_steps)(lambda: plgpu.barrier_arrive(self.read))
        return both
