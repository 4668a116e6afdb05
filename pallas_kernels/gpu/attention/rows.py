"""The masks and the softmax of one warpgroup's 64 query rows, which both paged attention kernels share."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, is_present
from jaxops.pallas_kernels.gpu.attention.plan import ROWS
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_ROW, broadcast_along, rem, zeros


class Partial(NamedTuple):
    """The attention over the tiles so far, before it is normalised."""

    out: Array
    softmax: Softmax


def _broadcast_rows(per_row: Array, columns: int) -> Array:
    """Repeats each row's value across `columns`. A scalar is left as it is."""
    return broadcast_along(per_row, (ROWS, columns), 0) if per_row.ndim else per_row


@dataclasses.dataclass(frozen=True)
class QueryRows:
    work: BlockWork
    first_row: Array
    logit_scale: Array

    @classmethod
    def of(cls, work: BlockWork, warpgroup: Array | int = 0) -> "QueryRows":
        return cls(work, work.first_row + warpgroup * ROWS, work.refs.logit_scale[work.kv_head])

    def numbers(self) -> Array:
        return self.first_row + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)

    def start(self) -> Partial:
        tiling = self.work.geometry.tiling
        lanes = round_up(tiling.v.lanes, 64) if tiling.ring else tiling.v.lanes
        return Partial(zeros(ROWS, lanes), Softmax.start(self.work.load_sinks(self.first_row)))

    def add(self, state: Partial, logits: Array, step: Array, present: Array) -> tuple[Partial, list[Array]]:
        """Takes in a tile's `q · k`. Returns the state, and the weights whose values `out` still lacks."""
        operands = self.work.geometry.tiling.operands
        softmax, rescale, weights = state.softmax.add(self.mask(self.scale(logits), step, present))
        out = state.out * _broadcast_rows(rescale, state.out.shape[1])
        return Partial(out, softmax), operands.split(weights, operands.q_terms)

    def finish(self, state: Partial) -> tuple[Array, Array]:
        """Returns the normalised output and the natural log-sum-exp.

        What only this needs is loaded here, since the loop has no register to spare.
        """
        work = self.work
        lanes = state.out.shape[1]
        live = jnp.int32(self.numbers() < work.q_length * work.geometry.ratio)
        normalizer = state.softmax.normalizer(work.refs.v_scale[work.kv_head])
        out = jnp.where(
            _broadcast_rows(live, lanes) == 1, state.out * _broadcast_rows(normalizer, lanes), 0.0
        )
        return out, jnp.where(live == 1, state.softmax.lse, work.load_sinks(self.first_row))

    def scale(self, logits: Array) -> Array:
        cap = self.work.geometry.masking.soft_cap
        if cap is None:
            return logits * (self.logit_scale * LOG2_E)
        return jnp.tanh(logits * (self.logit_scale * (1 / cap))) * (cap * LOG2_E)

    def mask(self, logits: Array, step: Array, present: Array) -> Array:
        """Sets hidden logits to -inf. A tile that every row sees whole skips the comparisons."""
        geometry = self.work.geometry
        tiling = geometry.tiling
        lengths = (self.work.length, self.work.q_length)
        first = self.work.first_slot(step)

        def masked() -> Array:
            key = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=MATRIX)
            start, end = geometry.visible(self.numbers(), *lengths)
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
