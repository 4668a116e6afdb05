"""The warpgroups of Hopper's paged attention kernel that multiply, each for 64 query rows."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionTiling
from jaxops.pallas_kernels.gpu.attention.producer import PageRing
from jaxops.pallas_kernels.gpu.attention.rows import Partial, QueryRows, rescaled
from jaxops.pallas_kernels.gpu.lib.launch import SHORT_OF_REGISTERS
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, rem, unhoistable


@dataclasses.dataclass(frozen=True)
class Consumer:
    """One consumer warpgroup. `index` says which of the block's one or two it is."""

    rows: QueryRows
    index: Array
    q: Ref
    """The queries, `[terms, 64, lanes]`, in shared memory."""
    k: PageRing
    v: PageRing
    present_ref: Ref
    turn: Ref

    @property
    def tiling(self) -> AttentionTiling:
        return self.rows.work.geometry.tiling

    def run(self) -> Partial:
        state = self.rows.start()
        if self.tiling.overlap:
            return lax.cond(self.rows.work.num_tiles > 0, self.attend_overlapped, lambda state: state, state)
        pl.when(self.index == 1)(self.end_turn)
        state = lax.fori_loop(jnp.int32(0), self.rows.work.num_tiles, self.attend_tile, state)
        pl.when(self.index == 0)(self.begin_turn)
        return state

    def attend_tile(self, step: Array, state: Partial) -> Partial:
        softmax, rescale, weights = self.score(step, state.softmax)
        # Without this the compiler may sink the softmax below the barrier, into the other consumer's turn.
        out, softmax, terms = lax.optimization_barrier(
            (rescaled(state.out, rescale), softmax, self.terms(weights))
        )
        out = self.add_values(step, terms, out, self.end_turn)
        self.release(self.v, step)
        return Partial(out, softmax)

    def attend_overlapped(self, state: Partial) -> Partial:
        """A tile's softmax runs while the tensor cores add the values of the tile before."""
        num_tiles = self.rows.work.num_tiles
        pl.when(self.index == 1)(self.end_turn)
        softmax, _, weights = self.score(jnp.int32(0), state.softmax)
        carry = (Partial(state.out, softmax), self.terms(weights))
        state, terms = lax.fori_loop(jnp.int32(1), num_tiles, self.overlapped_step, carry)
        out = self.add_values(
            num_tiles - 1, terms, state.out, lambda: pl.when(self.index == 0)(self.end_turn)
        )
        return state._replace(out=out)

    def overlapped_step(self, step: Array, carry: tuple[Partial, list[Array]]) -> tuple[Partial, list[Array]]:
        state, terms = carry
        operands = self.tiling.operands

        def multiply(products: Ref, out: Ref) -> tuple[Partial, list[Array]]:
            wait_for_out = self.add_onto(out, state.out)
            present = self.start_keys(step, products)
            self.start_values(step - 1, terms, out)
            self.end_turn()
            logits = plgpu.wgmma_accumulator_load(products, wait_n=len(operands.products))
            self.release(self.k, step)
            softmax, rescale, weights = self.rows.add(state.softmax, logits, step, present)
            total = wait_for_out()
            self.release(self.v, step - 1)
            return Partial(rescaled(total, rescale), softmax), self.terms(weights)

        return pl.run_scoped(multiply, self.products, self.sums)

    def score(self, step: Array, softmax: Softmax) -> tuple[Softmax, Array, Array]:
        """Takes a turn for a tile's keys alone, and returns what `Softmax.add` does."""

        def multiply(products: Ref) -> tuple[Array, Array]:
            present = self.start_keys(step, products)
            self.end_turn()
            return products[...], present

        products, present = pl.run_scoped(multiply, self.products)
        self.release(self.k, step)
        return self.rows.add(softmax, products, step, present)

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
        if self.tiling.operands.sums_apart:
            return lambda: start + accumulator[...]
        return self.tiling.operands.threads.accumulate_onto(accumulator, start)

    @property
    def products(self) -> Ref:
        return plgpu.ACC((ROWS, self.tiling.block_kv), jnp.float32)

    @property
    def sums(self) -> Ref:
        return plgpu.ACC((ROWS, self.tiling.v.lanes), jnp.float32)

    def terms(self, weights: Array) -> list[Array]:
        return self.tiling.operands.split(weights, self.tiling.operands.q_terms)

    def start_keys(self, step: Array, products: Ref) -> Array:
        """Begins a turn with a tile's `q · k`, and returns its `Lookup.present`."""
        slot = rem(step, self.tiling.operand_stages)
        plgpu.barrier_wait(self.k.full.at[slot])
        present = self.present_ref[slot]
        is_tight = max(self.tiling.k.lanes, self.tiling.v.lanes) > 128 or self.rows.work.geometry.has_ranges
        q = unhoistable(self.q, step) if is_tight or SHORT_OF_REGISTERS else self.q
        self.begin_turn()
        for i, j in self.tiling.operands.products:
            plgpu.wgmma(products, q.at[i], self.k.tiles.at[slot, j].transpose((1, 0)))
        return present

    def start_values(self, step: Array, weights: list[Array], out: Ref) -> None:
        slot = rem(step, self.tiling.operand_stages)
        plgpu.barrier_wait(self.v.full.at[slot])
        for i, j in self.tiling.operands.products:
            plgpu.wgmma(out, weights[i], self.v.tiles.at[slot, j])

    def begin_turn(self) -> None:
        """Two consumers start their products in turn, so that one's softmax runs under the other's.

        This is FlashAttention-3's ping-pong scheduling.
        """
        if self.tiling.consumers == 2:
            plgpu.barrier_wait(self.turn.at[self.index])

    def end_turn(self) -> None:
        if self.tiling.consumers == 2:
            plgpu.barrier_arrive(self.turn.at[1 - self.index])

    def release(self, ring: PageRing, step: Array) -> None:
        """Gives a stage back to the producer, unless no later tile will use it."""
        stages = self.tiling.operand_stages
        pl.when(step + stages < self.rows.work.num_tiles)(
            lambda: plgpu.barrier_arrive(ring.free.at[rem(step, stages)])
        )
