"""The warpgroups of the paged attention kernel that multiply: an online softmax over 64 query rows each."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionGeometry, AttentionTiling
from jaxops.pallas_kernels.gpu.attention.producer import BlockWork, PageRing, is_present
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_ROW, Ref, broadcast_along, rem


class _SoftmaxState(NamedTuple):
    """The carry of the online softmax. Logits are in base 2, which is what the hardware exponentiates."""

    out: Array
    running_max: Array
    denominator: Array


def _broadcast_rows(per_row: Array, columns: int) -> Array:
    """Repeats each row's value across `columns`. A scalar is left as it is."""
    return broadcast_along(per_row, (ROWS, columns), 0) if per_row.ndim else per_row


@dataclasses.dataclass(frozen=True)
class Consumer:
    """One consumer warpgroup. `index` says which of the block's one or two it is."""

    geometry: AttentionGeometry
    work: BlockWork
    index: Array
    q: Ref
    """The queries, `[terms, 64, lanes]`, in shared memory."""
    k: PageRing
    v: PageRing
    present_ref: Ref
    turn: Ref
    logit_scale: Array

    @property
    def tiling(self) -> AttentionTiling:
        return self.geometry.tiling

    @property
    def first_row(self) -> Array:
        return self.work.first_row + self.index * ROWS

    def rows(self) -> Array:
        return self.first_row + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)

    def run(self, load_sinks: Callable[[], Array], load_v_scale: Callable[[], Array]) -> tuple[Array, Array]:
        """Returns the normalised output and the natural log-sum-exp of this warpgroup's rows.

        What only the epilogue needs is loaded there, since the loop has no register to spare.
        """
        sinks = load_sinks() * LOG2_E
        # A sink is a logit with no value, so it is the softmax's initial state.
        running_max = jnp.maximum(sinks, FLOOR)
        out = plgpu.layout_cast(jnp.zeros((ROWS, self.tiling.v.lanes), jnp.float32), MATRIX)
        pl.when(self.index == 1)(self.take_turns)
        state = lax.fori_loop(
            0,
            self.work.num_tiles,
            self.attend_tile,
            _SoftmaxState(out, running_max, jnp.exp2(sinks - running_max)),
        )
        pl.when(self.index == 0)(self.take_turns)

        live = jnp.int32(self.rows() < self.work.q_length * self.geometry.ratio)
        lanes = self.tiling.v.lanes
        normalizer = jnp.where(state.denominator == 0, 0.0, load_v_scale() / state.denominator)
        out = jnp.where(
            _broadcast_rows(live, lanes) == 1, state.out * _broadcast_rows(normalizer, lanes), 0.0
        )
        lse = state.running_max * (1 / LOG2_E) + jnp.log(state.denominator)
        return out, jnp.where(live == 1, lse, load_sinks())

    def take_turns(self) -> None:
        """Keeps two consumers half a step apart, so that one's softmax runs under the other's products.

        This is FlashAttention-3's ping-pong scheduling.
        """
        if self.tiling.consumers == 2:
            plgpu.barrier_arrive(self.turn)
            plgpu.barrier_wait(self.turn)

    def attend_tile(self, step: Array, state: _SoftmaxState) -> _SoftmaxState:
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
        logits = self.mask(self.scale(logits), step, present)

        running_max = jnp.maximum(state.running_max, logits.max(axis=1))
        rescale = jnp.exp2(state.running_max - running_max)
        weights = jnp.exp2(logits - _broadcast_rows(running_max, self.tiling.block_kv))
        out = state.out * _broadcast_rows(rescale, self.tiling.v.lanes)
        denominator = state.denominator * rescale + weights.sum(axis=1)
        # Without this the compiler may sink the softmax below the barrier, into the other consumer's turn.
        out, denominator, terms = lax.optimization_barrier(
            (out, denominator, operands.split(weights, operands.q_terms))
        )
        plgpu.barrier_wait(self.v.full.at[slot])
        self.take_turns()

        def multiply_values(out: Ref) -> None:
            for i, j in operands.products:
                plgpu.wgmma(out, terms[i], self.v.tiles.at[slot, j])

        out = pl.run_state(multiply_values)(plgpu.ACC.init(out))
        self.release(self.v, step)
        return _SoftmaxState(out, running_max, denominator)

    def release(self, ring: PageRing, step: Array) -> None:
        """Gives a stage back to the producer, unless no later tile will use it."""
        stages = self.tiling.operand_stages
        pl.when(step + stages < self.work.num_tiles)(
            lambda: plgpu.barrier_arrive(ring.free.at[rem(step, stages)])
        )

    def scale(self, logits: Array) -> Array:
        cap = self.geometry.masking.soft_cap
        if cap is None:
            return logits * (self.logit_scale * LOG2_E)
        return jnp.tanh(logits * (self.logit_scale * (1 / cap))) * (cap * LOG2_E)

    def mask(self, logits: Array, step: Array, present: Array) -> Array:
        """Sets hidden logits to -inf. A tile that every row sees whole skips the comparisons."""
        geometry = self.geometry
        tiling = self.tiling
        lengths = (self.work.length, self.work.q_length)
        first = (self.work.first_tile + step) * tiling.block_kv

        def masked() -> Array:
            key = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=MATRIX)
            start, end = geometry.visible(self.rows(), *lengths)
            visible = (key < _broadcast_rows(end - first, tiling.block_kv)) & is_present(present, key, tiling)
            if geometry.masking.window is not None:
                visible &= key >= _broadcast_rows(start - first, tiling.block_kv)
            if geometry.padded:
                visible &= rem(first + key, tiling.k.rows) < tiling.k.page_size
            return jnp.where(visible, logits, -jnp.inf)

        if geometry.padded:
            return masked()
        latest_start, _ = geometry.visible(self.first_row + tiling.consumer_rows - 1, *lengths)
        _, earliest_end = geometry.visible(self.first_row, *lengths)
        all_visible = (first >= latest_start) & (first + tiling.block_kv <= earliest_end)
        return lax.cond(all_visible & (present == (1 << tiling.pieces) - 1), lambda: logits, masked)
