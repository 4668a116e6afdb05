"""What one block of sparse attention's backward kernel does: one unit, 64 slots at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core import fixed_point
from jaxops._core.soft_cap import scaled_logits, slope
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    Ref,
    barriers,
    broadcast_along,
    unhoistable,
)
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.plan import UnitWork

_ALONE = 192
_MOST_LANES = 576  # The channels of `dq` that one warpgroup holds, and that two do.
_WIDEST = 256  # The largest N of one wgmma.


def warpgroups(geometry: SparseGeometry) -> int:
    return 1 if geometry.lanes <= _ALONE else 2


def factor_terms(geometry: SparseGeometry) -> int:
    """Returns the number of 16-bit terms that the weights and the logits' gradients are split into."""
    return max(geometry.operands.q_terms, geometry.operands.kv_terms)


def fits(geometry: SparseGeometry) -> bool:
    operands = geometry.operands
    lanes = operands.q_terms * (geometry.lanes + geometry.value_lanes) + 2 * TILE * factor_terms(geometry)
    lanes += operands.kv_terms * sum(geometry.stored_lanes)
    return geometry.lanes <= _MOST_LANES and 2 * TILE * lanes <= operands.card.smem_bytes


class SparseGradScratch(NamedTuple):
    """The shared memory of one block, and the barrier at which its warpgroups meet."""

    q: Ref
    dout: Ref
    tiles: list[Ref]
    weights: Ref
    """The softmax weights, `[terms, heads, slots]`."""
    dlogits: Ref
    meeting: Ref

    @classmethod
    def scratch(cls, geometry: SparseGeometry) -> "SparseGradScratch":
        q_terms, kv_terms = geometry.operands.q_terms, geometry.operands.kv_terms
        return cls(
            geometry.buffer(q_terms, geometry.lanes),
            geometry.buffer(q_terms, geometry.value_lanes),
            [geometry.buffer(kv_terms, lanes) for lanes in geometry.stored_lanes],
            geometry.buffer(factor_terms(geometry), TILE),
            geometry.buffer(factor_terms(geometry), TILE),
            barriers(arrivals=warpgroups(geometry)),
        )

    def unhoistable(self, tile: Array) -> "SparseGradScratch":
        return SparseGradScratch._make((*unhoistable(self[:-1], tile), self.meeting))


class Inputs(NamedTuple):
    dout: Ref
    """The output's cotangent, as a table like the queries'."""
    lse: Ref
    delta: Ref
    skip: Ref
    """This is -1 for a query whose rows of `dk` have been added before, and 0 for the others."""
    per_unit: Sequence[Ref] | None
    """For the keys and the values, this is 1 over each row's fixed-point unit. It is None for float sums."""


@dataclasses.dataclass(frozen=True)
class GradWarpgroup:
    """One of a block's one or two warpgroups, each of which owns some channels of every result.

    The first computes the weights, and the last computes their gradient.
    """

    work: UnitWork
    index: int
    shared: SparseGradScratch
    inputs: Inputs
    terms: int
    dq: Ref
    dlogits_total: Ref
    """The sum of the leading terms of each head's logits' gradients, `[n, *heads_shape]`."""
    sums: list[Ref]
    """The sums of `dk` and `dv`, `[limbs, rows, lanes]`. The last 64 rows take what is not to be added."""

    @property
    def is_last(self) -> bool:
        return self.index == warpgroups(self.work.geometry) - 1

    def own(self, lanes: int, multiple: int = TILE) -> tuple[int, int]:
        """Returns this warpgroup's range of `lanes` channels. The first also fetches, so it gets fewer."""
        middle = lanes // multiple // 2 * multiple
        return 0 if self.index == 0 else middle, lanes if self.is_last else middle

    def meet(self) -> None:
        self.work.meet(self.shared.meeting, warpgroups(self.work.geometry))

    def run(self) -> None:
        work = self.work
        shared = self.shared
        num_tiles = self.work.tiles()
        query, unit = work.place[0], work.heads_place
        # With `mma` the operands take registers too, so only even halves of the widest `dq` fit.
        first, stop = self.own(work.geometry.lanes, 32 if work.operands.card.portable else TILE)
        width = _WIDEST if work.geometry.sharers == 1 else TILE
        pieces = [slice(at, min(at + width, stop)) for at in range(first, stop, width)]
        lse = work.load_per_head(self.inputs.lse.at[query, unit], PER_ROW, jnp.inf) * LOG2_E
        delta = work.load_per_head(self.inputs.delta.at[query, unit], PER_ROW, 0.0)
        scale = work.tables.logit_scale[work.group]

        def start() -> None:
            work.fetch_heads(work.tables.q, shared.q)
            work.fetch_heads(self.inputs.dout, shared.dout)
            work.fetch_slots(work.load_slots(0), shared.tiles)

        def step(tile: Array, state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            dq, dlogits_sum = state
            # Slots are loaded early, but by a second warpgroup whose `mma` leaves it no registers for them.
            slots = None if work.operands.card.portable and self.index == 1 else work.load_slots(tile)
            following = work.load_slots(tile + 1)
            this = dataclasses.replace(self, shared=self.shared.unhoistable(tile))
            shared = this.shared
            if self.index == 0:
                work.operands.wait_for_fetches()
            self.meet()
            dlogits_sum = this.differentiate_softmax(tile, scale, lse, delta, dlogits_sum)
            dq = [this.add_to_dq(tile, *pair) for pair in zip(pieces, dq, strict=True)]
            self.meet()  # What is left does not read the keys, so the next can land meanwhile.
            if self.index == 0:
                pl.when(tile + 1 < num_tiles)(lambda: work.fetch_slots(following, shared.tiles))
            slots = work.load_slots(tile) if slots is None else slots
            this.add_rows(work.rows_in_group(slots) | self.inputs.skip[query])
            return dq, dlogits_sum

        if self.index == 0:
            pl.when(num_tiles > 0)(start)
        zeros = [plgpu.layout_cast(jnp.zeros((TILE, x.stop - x.start), jnp.float32), MATRIX) for x in pieces]
        dlogits_sum = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), PER_ROW)
        parts, dlogits_sum = lax.fori_loop(jnp.int32(0), num_tiles, step, (zeros, dlogits_sum))
        if self.is_last:
            work.store_per_head(self.dlogits_total.at[query, unit], dlogits_sum)
        for columns, dq in zip(pieces, parts, strict=True):
            work.store_heads(self.dq.at[query, unit, :, columns], dq)

    def add_to_dq(self, tile: Array, columns: slice, dq: Array) -> Array:
        operands = (terms_of(self.shared.dlogits), terms_of(self.shared.tiles[0], columns))
        if self.work.geometry.sharers == 1:
            return self.work.operands.multiply(*operands, dq)
        # A factor of 0 would not keep a key's NaN from the queries that did not choose it.
        return dq + self.work.for_owners(tile, self.work.operands.multiply(*operands), 0.0)

    def differentiate_softmax(
        self, tile: Array, scale: Array, lse: Array, delta: Array, dlogits_sum: Array
    ) -> Array:
        """Leaves the weights and the logits' gradient in shared memory, and adds that to `dlogits_sum`."""
        shared = self.shared
        multiply = self.work.operands.multiply
        shape = (TILE, TILE)
        alone = self.index == 0 and self.is_last
        cap = self.work.geometry.soft_cap

        def find_weights() -> tuple[Array, Array]:
            """Returns the logits too."""
            products = multiply(terms_of(shared.q), terms_of(shared.tiles[0], transposed=True))
            slots = self.work.load_slots(tile, layout=PER_COLUMN)
            logits = scaled_logits(products, scale * LOG2_E, cap)
            weights = jnp.exp2(logits - broadcast_along(lse, shape, 0))
            weights = jnp.where(broadcast_along(slots, shape, 1) >= 0, weights, 0.0)
            return logits, self.work.for_owners(tile, weights, 0.0)

        if self.index == 0:
            logits, weights = find_weights()
            self.publish(shared.weights, weights)
        if self.is_last:
            values = terms_of(shared.tiles[-1], slice(0, self.work.geometry.value_lanes), transposed=True)
            dweights = multiply(terms_of(shared.dout), values)
        if not alone:
            self.meet()
        if self.is_last:
            if not alone and cap is not None:  # Its slope cannot be told from the rounded weights.
                logits, weights = find_weights()
            elif not alone:
                first, *rest = (
                    plgpu.load(x.ref, layout=MATRIX).astype(jnp.float32) for x in terms_of(shared.weights)
                )
                weights = sum(rest, first)
            dlogits = weights * scale * (dweights - broadcast_along(delta, shape, 0))
            if cap is not None:  # The known total is that of the gradients before the slope.
                whole, dlogits = dlogits, dlogits * slope(logits, cap)
                dlogits_sum += self.work.for_owners(tile, whole - dlogits, 0.0).sum(axis=1)
            dlogits = self.work.for_owners(tile, dlogits, 0.0)
            dlogits_sum += self.publish(shared.dlogits, dlogits).astype(jnp.float32).sum(axis=1)
        if not alone:
            self.meet()
        return dlogits_sum

    def publish(self, ref: Ref, values: Array) -> Array:
        """Stores `values` in shared memory as 16-bit terms to multiply, and returns the leading term."""
        parts = self.work.operands.split(values, ref.shape[0])
        for term, part in enumerate(parts):
            ref[term] = part
        self.work.operands.commit()
        return parts[0]

    def add_rows(self, rows: Array) -> None:
        """Adds the tile's rows of `dk`, and of `dv`, to their sums, a band of 64 channels at a time."""
        shared = self.shared
        threads = self.work.threads
        of_keys, of_values = (shared.dlogits, shared.q), (shared.weights, shared.dout)
        sources = [[of_keys, of_values]] if len(self.sums) == 1 else [[of_keys], [of_values]]
        for i, (sums, products) in enumerate(zip(self.sums, sources, strict=True)):
            units = self.inputs.per_unit
            per_unit = threads.gather(units[i], rows, PER_ROW, rows >= 0) if units else None
            spare = sums.shape[1] - TILE + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
            targets = jnp.where(rows >= 0, rows, spare)
            first, stop = self.own(sums.shape[2])
            # Latent values end before the keys do.
            middle = min(max(products[-1][1].shape[2], first), stop)
            for start, end, terms in ((first, middle, products), (middle, stop, products[:1])):
                # If this loop were unrolled, ptxas would hold several bands at once, and spill.
                if start < end:
                    add = functools.partial(self.add_band, sums, terms, targets, per_unit)
                    pl.loop(start // TILE, end // TILE)(add)

    def add_band(
        self, sums: Ref, products: list[tuple[Ref, Ref]], rows: Array, per_unit: Array | None, index: Array
    ) -> None:
        band = None
        columns = pl.ds(index * TILE, TILE)
        for factors, heads in products:
            band = self.work.operands.multiply(
                terms_of(factors, transposed=True), terms_of(heads, columns), band
            )
        assert band is not None
        limbs = [band]
        if per_unit is not None:
            limbs = fixed_point.encode(
                band * broadcast_along(per_unit, band.shape, 0), sums.shape[0], self.terms
            )
        for limb, values in enumerate(limbs):
            self.work.threads.add_pairs(
                sums.at[limb, :, columns], rows, values, self.work.operands.card.portable
            )
