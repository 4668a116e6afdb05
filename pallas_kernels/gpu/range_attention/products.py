"""The arithmetic of one warpgroup in range attention's backward kernels, which is the same in both."""

import dataclasses
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.soft_cap import scaled_logits, slope
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import in_base_2
from jaxops.pallas_kernels.gpu.lib.tiles import Ref, broadcast_along, unhoistable, zeros
from jaxops.pallas_kernels.gpu.range_attention.exchange import Exchange
from jaxops.pallas_kernels.gpu.range_attention.passes import Found, PairValues, Pass, QueryPass
from jaxops.pallas_kernels.gpu.range_attention.plan import DLOGITS, ROWS, WEIGHTS, Piece
from jaxops.pallas_kernels.gpu.range_attention.sides import Stage, Statistics

_LEAST_WEIGHT = 2.0**-16  # Where a sink leaves the keys less, `1 - its share` is mostly rounding.


class State(NamedTuple):
    pieces: list[Array]
    mean_keys: list[Array]
    """`weights @ keys` in each piece's channels, if the plan finds the mean key."""
    row_sums: dict[int, Array]
    """Of each row's `DLOGITS` and `WEIGHTS`, as they were rounded to be multiplied, where they are needed."""


class Factors(NamedTuple):
    """Those of one pair of tiles, each under `DLOGITS` or `WEIGHTS`, as far as they are needed."""

    terms: dict[int, list[Array]]
    capped_off: dict[int, Array]
    """What the soft cap's slope took from each row's sum."""


@dataclasses.dataclass(frozen=True)
class Sums(Generic[Found]):
    """Some channels of the gradients of one resident tile."""

    work: Pass[Found]
    tile: Array
    resident: list[Ref]
    part: int
    exchange: Exchange | None
    statistics: Statistics | None
    """What `Pass.look_up_resident` gave."""
    scale: Array

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.work.plan.parts[self.part]

    @property
    def summed_factors(self) -> tuple[int, ...]:
        if self.work.plan.finds_mean_key:
            return DLOGITS, WEIGHTS
        return (DLOGITS,) if isinstance(self.work, QueryPass) and self.part == 0 else ()

    def start(self) -> State:
        def accumulators() -> list[Array]:
            return [zeros(ROWS, x.stop - x.start) for x in self.pieces]

        mean_keys = accumulators() if self.work.plan.finds_mean_key else []
        return State(accumulators(), mean_keys, {i: zeros(ROWS) for i in self.summed_factors})

    def add(self, state: State, step: Array, is_whole: Array, stage: Stage) -> State:
        """Adds one streamed tile."""
        operands = self.work.plan.operands
        pairs = self.work.pair_values(self.tile, self.statistics, step, stage)
        factors, capped_off = self.factors(step, stage.buffers, pairs, is_whole)
        row_sums = dict(state.row_sums)
        if row_sums:
            # Otherwise each number is rounded by itself, which is far slower than in pairs.
            factors = lax.optimization_barrier(factors)
        for i in row_sums:
            for term in factors[i]:
                row_sums[i] += term.astype(jnp.float32).sum(axis=1)
            if i in capped_off:
                row_sums[i] += capped_off[i]
        totals = []
        for piece, total in zip(self.pieces, state.pieces, strict=True):
            for i in piece.factors:
                total = operands.multiply(factors[i], terms_of(stage.buffers[i], piece.columns), total)
            totals.append(total)
        mean_keys = [
            operands.multiply(factors[WEIGHTS], terms_of(stage.buffers[0], piece.columns), total)
            for piece, total in zip(self.pieces, state.mean_keys, strict=False)
        ]
        return State(totals, mean_keys, row_sums)

    def factors(self, step: Array, streamed: list[Ref], pairs: PairValues, is_whole: Array) -> Factors:
        plan = self.work.plan
        known, cap = pairs.statistics, in_base_2(plan.soft_cap)
        # The portable kernel for `dk` is the one that takes fewer registers with its addresses hoisted.
        hoists = plan.operands.card.portable and not isinstance(self.work, QueryPass)
        resident = self.resident if hoists else unhoistable(self.resident, step)

        def product(index: int, columns: slice) -> Array:
            rows = terms_of(resident[index], columns)
            return plan.operands.multiply(rows, terms_of(streamed[index], columns, transposed=True))

        def find_logits() -> Array:
            return scaled_logits(product(0, slice(None)), self.scale * LOG2_E, cap)

        def weights_of(logits: Array) -> Array:
            exponents = logits - pairs.of_queries(known.lse)

            def masked() -> Array:
                key = pairs.keys()
                is_visible = (key >= pairs.of_queries(known.start)) & (key < pairs.of_queries(known.end))
                return jnp.where(is_visible, jnp.exp2(exponents), 0.0)

            # With less in the branches, ptxas would mask every tile.
            return lax.cond(is_whole, lambda: jnp.exp2(exponents), masked)

        def dlogits_per_weight() -> Array:
            return product(-1, slice(0, plan.value_lanes)) * self.scale - pairs.of_queries(known.delta)

        needed = sorted({i for piece in self.pieces for i in piece.factors}.union(self.summed_factors))
        capped_off = {}
        if self.exchange is None:
            logits = find_logits()
            found = {WEIGHTS: weights_of(logits)}
            if DLOGITS in needed:
                found[DLOGITS] = found[WEIGHTS] * dlogits_per_weight()
            # The weights get the slope only where they make the mean key, and not `dv`.
            for i in (i for i in found if i == DLOGITS or plan.finds_mean_key):
                if cap is not None:
                    whole, found[i] = found[i], found[i] * slope(logits, cap)
                    capped_off[i] = (whole - found[i]).sum(axis=1)
        else:
            own = dlogits_per_weight() if self.part % 2 else weights_of(find_logits())
            weights, per_weight = self.exchange.swap(self.part % 2, own, step, self.work.num_steps)
            found = {WEIGHTS: weights, DLOGITS: weights * per_weight}
        # The mean key only multiplies a small correction, so one term of the weights is enough for it.
        terms = {DLOGITS: plan.factor_terms, WEIGHTS: 1 if plan.finds_mean_key else plan.factor_terms}
        return Factors({i: plan.operands.split(found[i], terms[i]) for i in needed}, capped_off)

    def write(self, state: State) -> None:
        gradients = self.corrected_dq(state) if state.mean_keys else state.pieces
        for piece, values in zip(self.pieces, gradients, strict=True):
            self.work.write(self.tile, piece, values)
        if isinstance(self.work, QueryPass) and self.part == 0:
            self.work.write_dlogits_sum(self.tile, state.row_sums[DLOGITS])

    def corrected_dq(self, state: State) -> list[Array]:
        """Adds what the logits' gradients miss of their total, shared among the keys by their weights.

        That is what an error in `delta` takes from each. The rounded weights are normalised again, since an
        offset of the keys would multiply what their own sum misses.
        """
        work = self.work
        assert isinstance(work, QueryPass)
        totals = work.sequence.look_up_totals(work.first_row + self.tile * ROWS, work.head)
        missed = totals.dlogits[...] - state.row_sums[DLOGITS]
        weights_sum = state.row_sums[WEIGHTS]
        factor = jnp.where(weights_sum > _LEAST_WEIGHT, missed * (totals.weights[...] / weights_sum), 0.0)
        return [
            dq + broadcast_along(factor, dq.shape, 0) * mean_key
            for dq, mean_key in zip(state.pieces, state.mean_keys, strict=True)
        ]
