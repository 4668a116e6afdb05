"""Brings a backward kernel's tiles into shared memory, and runs its warpgroups.

On Hopper a producer warpgroup fetches, so that two consumers drift apart and one's exponentials run under
the other's products. A portable block is one warpgroup, which fetches for itself. Both copy with `cp.async`
and not TMA, since that can put zeros in the place of any row.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.gpu.lib import copy_pipeline
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.stages import Handoff, run_roles
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, div, rem, shared, swizzled
from jaxops.pallas_kernels.gpu.range_attention.exchange import Exchange
from jaxops.pallas_kernels.gpu.range_attention.passes import Found, Pass
from jaxops.pallas_kernels.gpu.range_attention.plan import ROWS, PassPlan
from jaxops.pallas_kernels.gpu.range_attention.products import State, Sums
from jaxops.pallas_kernels.gpu.range_attention.sides import Stage, Statistics

_LENT = 128  # The producer keeps 40 registers.


class Scratch(NamedTuple):
    resident: list[Ref]
    """Each array's `[row_tiles, terms, 64, lanes]`."""
    streamed: list[Ref]
    """Each array's `[stages, terms, height, lanes]`."""
    statistics: Statistics
    """Each `[stages, 64]`, for streamed queries."""
    handoff: Handoff
    exchange: Exchange | None

    @classmethod
    def of(cls, plan: PassPlan) -> "Scratch":
        resident, streamed = (
            [swizzled((count, side.terms, rows, n), plan.operands.dtype, plan.swizzle) for n in side.lanes]
            for side, count, rows in (
                (plan.resident, plan.row_tiles, ROWS),
                (plan.streamed, plan.stages, plan.height),
            )
        )
        types = (jnp.int32, jnp.int32, jnp.float32, jnp.float32)
        statistics = Statistics._make(shared((plan.stages, ROWS), dtype) for dtype in types)
        exchange = Exchange.scratch(plan) if plan.exchanged else None
        return cls(resident, streamed, statistics, Handoff.scratch(plan.stages, plan.consumers), exchange)

    def tile(self, index: Index) -> list[Ref]:
        return [x.at[index] for x in self.resident]

    def stage(self, step: Index) -> Stage:
        slot = rem(step, self.handoff.stages)
        return Stage(
            [x.at[slot] for x in self.streamed], Statistics._make(x.at[slot] for x in self.statistics)
        )


def warpgroups(plan: PassPlan) -> int:
    return 1 if plan.operands.card.portable else plan.consumers + 1


def run_block(plan: PassPlan, find_work: Callable[[], Pass[Found]], scratch: Scratch) -> None:
    def consume(warpgroup: Array) -> None:
        block = _Block(find_work(), scratch)
        block.for_own_part(
            warpgroup, block.fetch_and_consume if plan.operands.card.portable else block.consume
        )

    if plan.operands.card.portable:
        consume(jnp.int32(0))
    else:
        run_roles(plan.consumers, _LENT, lambda: _Block(find_work(), scratch).produce(), consume)


@dataclasses.dataclass(frozen=True)
class _Block(Generic[Found]):
    work: Pass[Found]
    scratch: Scratch

    @property
    def plan(self) -> PassPlan:
        return self.work.plan

    def for_own_part(self, consumer: Array, run: Callable[[Sums[Found]], None]) -> None:
        plan, work = self.plan, self.work
        tile = div(consumer, plan.parts_together)
        own = work.part_block * plan.parts_together + rem(consumer, plan.parts_together)

        def run_part(part: int) -> None:
            statistics, scale = work.look_up_resident(tile), work.sequence.tables.scale[0]
            run(Sums(work, tile, self.scratch.tile(tile), part, self.scratch.exchange, statistics, scale))

        if len(plan.parts) == 1:
            run_part(0)
            return
        for part in range(len(plan.parts)):
            pl.when(own == part)(functools.partial(run_part, part))

    def fetch_resident(self) -> None:
        @pl.when(self.work.num_steps > 0)
        def _() -> None:
            pl.loop(0, self.plan.row_tiles)(lambda i: self.work.fetch_resident(i, self.scratch.tile(i)))

    def produce(self) -> None:
        """A tile lands in less time than the consumers take for one, so one fetch in flight is enough."""
        work, scratch = self.work, self.scratch

        def fetch(step: Array, _: int, found: Found) -> None:
            work.fetch(step, found, scratch.stage(step))

        self.fetch_resident()
        copy_pipeline.produce(
            self.plan.operands, [scratch.handoff], work.num_steps, work.look_up, fetch, looks_ahead=False
        )

    def consume(self, sums: Sums[Found]) -> None:
        work, scratch = self.work, self.scratch

        def take(step: Array, state: State) -> State:
            is_whole = work.is_whole(step)
            scratch.handoff.wait(step)
            state = sums.add(state, step, is_whole, scratch.stage(step))
            scratch.handoff.release(step, work.num_steps)
            return state

        sums.write(lax.fori_loop(jnp.int32(0), work.num_steps, take, sums.start()))

    def fetch_and_consume(self, sums: Sums[Found]) -> None:
        """What a fetch needs is looked up a step ahead, so that nothing waits for it."""
        work, scratch = self.work, self.scratch
        copies = CopyRing(self.plan.operands, self.plan.stages, self.plan.operands.commit)

        def fetch(step: Array, found: Found) -> None:
            pl.when(step < work.num_steps)(lambda: work.fetch(step, found, scratch.stage(step)))

        def take(step: Array, carry: tuple[State, Found]) -> tuple[State, Found]:
            state, found = carry
            is_whole = work.is_whole(step)
            copies.advance(lambda: fetch(step + copies.ahead, found))
            following = work.look_up(step + copies.depth)
            return sums.add(state, step, is_whole, scratch.stage(step)), following

        self.fetch_resident()
        copies.start(lambda step: fetch(jnp.int32(step), work.look_up(jnp.int32(step))))
        start = (sums.start(), work.look_up(jnp.int32(copies.ahead)))
        sums.write(lax.fori_loop(jnp.int32(0), work.num_steps, take, start)[0])
