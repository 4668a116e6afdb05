"""The warpgroups of `hopper_tma` that multiply, each for 64 rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.interfaces import Scored, rescaled
from jaxops.pallas_kernels.gpu.flash.ranges.rows import RangeRows
from jaxops.pallas_kernels.gpu.flash.tma_plan import TmaPlan
from jaxops.pallas_kernels.gpu.flash.tma_producer import PageRing
from jaxops.pallas_kernels.gpu.lib.launch import SHORT_OF_REGISTERS
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, rem, unhoistable, zeros


class Partial(NamedTuple):
    """The attention over the tiles so far, before it is normalised."""

    out: Array
    softmax: Softmax


@dataclasses.dataclass(frozen=True)
class Consumer:
    """One consumer warpgroup. `index` says which of the block's one or two it is."""

    plan: TmaPlan
    rows: RangeRows
    index: Array
    q: Ref
    """The queries, `[terms, 64, lanes]`, in shared memory."""
    q_scale: Array | float
    k: PageRing
    v: PageRing
    present_ref: Ref
    turn: Ref

    @property
    def num_tiles(self) -> Array:
        return self.rows.work.num_tiles

    def run(self) -> Partial:
        state = Partial(zeros(TILE, self.plan.geometry.value_lanes), self.rows.start())
        if self.plan.overlap:
            return lax.cond(self.num_tiles > 0, self.attend_overlapped, lambda state: state, state)
        pl.when(self.index == 1)(self.end_turn)
        state = lax.fori_loop(jnp.int32(0), self.num_tiles, self.attend_tile, state)
        pl.when(self.index == 0)(self.begin_turn)
        return state

    def attend_tile(self, step: Array, state: Partial) -> Partial:
        scored = self.score(step, state.softmax)
        # Without this the compiler may sink the softmax below the barrier, into the other consumer's turn.
        out, softmax, terms = lax.optimization_barrier(
            (rescaled(state.out, scored.rescale), scored.softmax, self.terms(scored.weights))
        )
        out = self.add_values(step, terms, out, self.end_turn)
        self.v.handoff.release(step, self.num_tiles)
        return Partial(out, softmax)

    def attend_overlapped(self, state: Partial) -> Partial:
        """A tile's softmax runs while the tensor cores add the values of the tile before."""
        num_tiles = self.num_tiles
        pl.when(self.index == 1)(self.end_turn)
        scored = self.score(jnp.int32(0), state.softmax)
        carry = (Partial(state.out, scored.softmax), self.terms(scored.weights))
        state, terms = lax.fori_loop(jnp.int32(1), num_tiles, self.overlapped_step, carry)
        out = self.add_values(
            num_tiles - 1, terms, state.out, lambda: pl.when(self.index == 0)(self.end_turn)
        )
        return state._replace(out=out)

    def overlapped_step(self, step: Array, carry: tuple[Partial, list[Array]]) -> tuple[Partial, list[Array]]:
        state, terms = carry
        operands = self.plan.operands

        def multiply(products: Ref, out: Ref) -> tuple[Partial, list[Array]]:
            wait_for_out = self.add_onto(out, state.out)
            present = self.start_keys(step, products)
            self.start_values(step - 1, terms, out)
            self.end_turn()
            logits = plgpu.wgmma_accumulator_load(products, wait_n=len(operands.products))
            self.k.handoff.release(step, self.num_tiles)
            scored = self.rows.add_products(state.softmax, logits, step, present, self.q_scale)
            total = wait_for_out()
            self.v.handoff.release(step - 1, self.num_tiles)
            return Partial(rescaled(total, scored.rescale), scored.softmax), self.terms(scored.weights)

        return pl.run_scoped(multiply, self.products, self.sums)

    def score(self, step: Array, softmax: Softmax) -> Scored:
        """Takes a turn for a tile's keys alone."""

        def multiply(products: Ref) -> tuple[Array, Array]:
            present = self.start_keys(step, products)
            self.end_turn()
            return products[...], present

        products, present = pl.run_scoped(multiply, self.products)
        self.k.handoff.release(step, self.num_tiles)
        return self.rows.add_products(softmax, products, step, present, self.q_scale)

    def add_values(self, step: Array, terms: list[Array], out: Array, end_turn: Callable[[], None]) -> Array:
        """Takes a turn for a tile's values alone."""

        def multiply(accumulator: Ref) -> Array:
            wait_for_out = self.add_onto(accumulator, out)
            self.begin_turn()
            self.start_values(step, terms, accumulator)
            end_turn()
            return wait_for_out()

        return pl.run_scoped(multiply, self.sums)

    def add_onto(self, accumulator: Ref, start: Array) -> Callable[[], Array]:
        """The result waits for all products, and returns `start` plus those that went to the accumulator."""
        if self.plan.operands.sums_apart:
            return lambda: start + accumulator[...]
        return self.plan.operands.threads.accumulate_onto(accumulator, start)

    @property
    def products(self) -> plgpu.ACC:
        return plgpu.ACC((TILE, self.plan.block_kv), jnp.float32)

    @property
    def sums(self) -> plgpu.ACC:
        return plgpu.ACC((TILE, self.plan.geometry.value_lanes), jnp.float32)

    def terms(self, weights: Array) -> list[Array]:
        return self.plan.operands.split(weights, self.plan.operands.q_terms)

    def start_keys(self, step: Array, products: Ref) -> Array:
        """Begins a turn with a tile's `q · k`, and returns its `TilePages.present`."""
        self.k.handoff.wait(step)
        present = self.present_ref[rem(step, self.plan.operand_stages)]
        # Hoisted, the queries' descriptors save 3% of the loop's instructions, if they fit in registers.
        is_tight = max(self.plan.geometry.stored_lanes) > 128 or SHORT_OF_REGISTERS
        q = unhoistable(self.q, step) if is_tight else self.q
        self.begin_turn()
        for i, j in self.plan.operands.products:
            plgpu.wgmma(products, q.at[i], self.k.at(step).at[j].transpose((1, 0)))
        return present

    def start_values(self, step: Array, weights: list[Array], out: Ref) -> None:
        self.v.handoff.wait(step)
        for i, j in self.plan.operands.products:
            plgpu.wgmma(out, weights[i], self.v.at(step).at[j])

    def begin_turn(self) -> None:
        """Two consumers start their products in turn, so that one's softmax runs under the other's.

        This is FlashAttention-3's ping-pong scheduling.
        """
        if self.plan.consumers == 2:
            plgpu.barrier_wait(self.turn.at[self.index])

    def end_turn(self) -> None:
        if self.plan.consumers == 2:
            plgpu.barrier_arrive(self.turn.at[1 - self.index])
