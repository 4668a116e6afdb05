"""The warpgroups of Hopper's paged attention kernel that multiply, each for 64 query rows."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionTiling
from jaxops.pallas_kernels.gpu.attention.producer import PageRing
from jaxops.pallas_kernels.gpu.attention.rows import Partial, QueryRows
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, rem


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

    def run(self) -> tuple[Array, Array]:
        """Returns the normalised output and the natural log-sum-exp of this warpgroup's rows."""
        state = self.rows.start()
        pl.when(self.index == 1)(self.take_turns)
        state = lax.fori_loop(0, self.rows.work.num_tiles, self.attend_tile, state)
        pl.when(self.index == 0)(self.take_turns)
        return self.rows.finish(state)

    def take_turns(self) -> None:
        """Keeps two consumers half a step apart, so that one's softmax runs under the other's products.

        This is FlashAttention-3's ping-pong scheduling.
        """
        if self.tiling.consumers == 2:
            plgpu.barrier_arrive(self.turn)
            plgpu.barrier_wait(self.turn)

    def attend_tile(self, step: Array, state: Partial) -> Partial:
        """Folds one tile of keys and values into the online softmax."""
        operands = self.tiling.operands
        slot = rem(step, self.tiling.operand_stages)
        plgpu.barrier_wait(self.k.full.at[slot])
        present = self.present_ref[slot]

        def multiply_keys(logits: Ref) -> Array:
            for i, j in operands.products:
                plgpu.wgmma(logits, self.q.at[i], self.k.tiles.at[slot, j].transpose((1, 0)))
            self.take_turns()
            return logits[...]

        logits = pl.run_scoped(multiply_keys, plgpu.ACC((ROWS, self.tiling.block_kv), jnp.float32))
        self.release(self.k, step)
        # Without this the compiler may sink the softmax below the barrier, into the other consumer's turn.
        state, weights = lax.optimization_barrier(self.rows.add(state, logits, step, present))
        plgpu.barrier_wait(self.v.full.at[slot])
        self.take_turns()

        def multiply_values(out: Ref) -> None:
            for i, j in operands.products:
                plgpu.wgmma(out, weights[i], self.v.tiles.at[slot, j])

        out = pl.run_state(multiply_values)(plgpu.ACC.init(state.out))
        self.release(self.v, step)
        return state._replace(out=out)

    def release(self, ring: PageRing, step: Array) -> None:
        """Gives a stage back to the producer, unless no later tile will use it."""
        stages = self.tiling.operand_stages
        pl.when(step + stages < self.rows.work.num_tiles)(
            lambda: plgpu.barrier_arrive(ring.free.at[rem(step, stages)])
        )
