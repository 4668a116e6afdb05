"""How a producer warpgroup hands the stages of a ring to consumers, whichever way it fetches them.

    producer:   wait_until_free(n)   fill the stage   announce(n)
                       ^                                  |
                       |                                  v
    consumers:  release(n - stages)                    wait(n)   use the stage   release(n)

Step `n` uses stage `n % stages`. Only Hopper's kernels have a producer.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import Ref, barriers, rem

_REGISTERS = 168  # What each thread of three warpgroups starts with: an SM has 64K in all.


class Handoff(NamedTuple):
    """A barrier for each stage, in each direction."""

    full: Ref
    free: Ref

    @classmethod
    def scratch(cls, stages: int, consumers: int, arrivals: int = 1) -> "Handoff":
        """`arrivals` is more than 1 if TMAs announce the stage themselves, each when it lands."""
        return cls(barriers(stages, arrivals), barriers(stages, consumers))

    @property
    def stages(self) -> int:
        return self.full.shape[0]

    def wait_until_free(self, step: Array) -> None:
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.free.at[rem(step, self.stages)]))

    def announce(self, step: Array) -> None:
        plgpu.barrier_arrive(self.full.at[rem(step, self.stages)])

    def wait(self, step: Array) -> None:
        plgpu.barrier_wait(self.full.at[rem(step, self.stages)])

    def release(self, step: Array, num_steps: Array) -> None:
        """A kernel may not end with an arrival that nobody waits for, so the last steps release nothing."""
        is_needed = step + self.stages < num_steps
        pl.when(is_needed)(lambda: plgpu.barrier_arrive(self.free.at[rem(step, self.stages)]))


def run_roles(
    consumers: int, lent: int, produce: Callable[[], None], consume: Callable[[Array], None]
) -> None:
    """Runs `consume(index)` in the block's first one or two warpgroups, and `produce` in the last.

    Two consumers need more registers than they start with, so each of the producer's threads lends `lent`.
    Each role should find its work for itself, or all would keep the others' in their registers.
    """
    warpgroup = lax.axis_index("warpgroup")

    def as_producer() -> None:
        if consumers == 2:
            plgpu.set_max_registers(_REGISTERS - lent, action="decrease")
        produce()

    def as_consumer() -> None:
        if consumers == 2:
            plgpu.set_max_registers(_REGISTERS + lent // 2, action="increase")
        consume(warpgroup)

    lax.cond(warpgroup == consumers, as_producer, as_consumer)
