"""What one block of the indexer's backward kernel does: 64 heads of one query, 64 slots at a time."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops import _fixed_point
from jaxops._sizes import ceil_div, round_up
from jaxops.pallas_kernels.gpu._compat import store
from jaxops.pallas_kernels.gpu._operands import Operands, multiply
from jaxops.pallas_kernels.gpu._tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    SMEM_BYTES,
    Ref,
    rem,
    spread,
    swizzled,
)

_SLOTS = HEADS = 64  # Each is wgmma's M in one of the products.
BAND = 64  # The columns of `dk` that are in registers at once. Each limb of each band has its own sums.
_STAGED_COLUMNS = 128
_STAGING = (_SLOTS, _STAGED_COLUMNS + 8)  # The spare columns spread rows over the banks.


@dataclasses.dataclass(frozen=True)
class Tiling:
    operands: Operands
    factor_terms: int
    """Of `dy` and of the weights."""
    lanes: int
    stages: int

    @classmethod
    def choose(cls, q: Any, k: Any, weights: Any) -> "Tiling | None":
        # A gradient can be too small for float16.
        operands = Operands.of(q.dtype, k.dtype, k.dtype, allow_float16=False)
        factor_terms = max(operands.q_terms, operands.kv_terms, 1 if weights == jnp.bfloat16 else 2)
        candidates = (cls(operands, factor_terms, round_up(q.shape[3], 64), stages) for stages in (2, 1))
        return next((x for x in candidates if x.smem_bytes <= SMEM_BYTES), None)

    @property
    def smem_bytes(self) -> int:
        rows = self.operands.q_terms * HEADS + self.stages * self.operands.kv_terms * _SLOTS
        return 2 * rows * self.lanes + 2 * self.factor_terms * _SLOTS * HEADS + 4 * math.prod(_STAGING)


class Shared(NamedTuple):
    q: Ref
    k: Ref
    active: Ref
    """`[terms, slots, heads]`: `dy` where `z > 0`."""
    staging: Ref

    @classmethod
    def scratch(cls, tiling: Tiling, sums_dtype: Any) -> "Shared":
        operands = tiling.operands
        return cls(
            swizzled((operands.q_terms, HEADS, tiling.lanes), operands.dtype),
            swizzled((tiling.stages, operands.kv_terms, _SLOTS, tiling.lanes), operands.dtype),
            swizzled((tiling.factor_terms, _SLOTS, HEADS), operands.dtype),
            plgpu.SMEM(_STAGING, sums_dtype),
        )


class _Slots(NamedTuple):
    """A tile of slots, in `PER_ROW`."""

    keys: Array
    """-1 for an empty slot."""
    dy: Array


@dataclasses.dataclass(frozen=True)
class Block:
    tiling: Tiling
    terms: int
    threads: Any
    shared: Shared
    q: Ref
    weights: Ref
    indices: Ref
    dy: Ref
    per_unit: Ref
    sums: Ref
    k: Ref
    limit: Array
    first_head: Array

    def run(self, dq_ref: Ref, dweights_ref: Ref) -> None:
        tiling, operands, shape = self.tiling, self.tiling.operands, (HEADS, self.tiling.lanes)
        first = self.load_slots(0)
        self.fetch(first, 0)
        for term, part in enumerate(operands.split(self.load_q(), operands.q_terms)):
            self.shared.q[term] = part
        weights = operands.split(self.load_weights(PER_COLUMN), tiling.factor_terms)

        def step(tile: Array, state: tuple[Array, _Slots, _Slots]) -> tuple[Array, _Slots, _Slots]:
            (u, slots, following), later = state, self.load_slots(tile + 2)
            self.threads.wait_for_fetches()  # Every warp is also done with the tile before.
            if tiling.stages == 2:
                self.fetch(following, tile + 1)
            u = self.add_tile(u, slots, weights, self.shared.k.at[rem(tile, tiling.stages)])
            if tiling.stages == 1:
                self.fetch(following, tile + 1)
            return u, following, later

        state = (plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX), first, self.load_slots(1))
        u = lax.fori_loop(0, ceil_div(self.indices.shape[0], _SLOTS), step, state)[0]

        # A query with no filled slot may be padding that holds NaN.
        dq = jnp.where(u == 0, 0.0, u * spread(self.load_weights(PER_ROW), shape, 0))
        self.store_dq(dq_ref, dq.astype(dq_ref.dtype))
        dweights = jnp.where(u == 0, 0.0, u * self.load_q().astype(jnp.float32)).sum(axis=1)
        head = self.heads(PER_ROW)
        self.threads.scatter(dweights_ref, head, dweights, PER_ROW, head < self.q.shape[0])
        self.threads.wait_for_fetches()
        self.threads.wait_for_additions()

    def heads(self, layout: Any) -> Array:
        return self.first_head + plgpu.broadcasted_iota(jnp.int32, (HEADS,), 0, layout=layout)

    def load_weights(self, layout: Any) -> Array:
        return self.threads.gather(
            self.weights, self.heads(layout), layout, self.heads(layout) < self.q.shape[0]
        )

    @property
    def is_whole(self) -> bool:
        return self.q.shape[0] % HEADS == 0 and self.q.shape[1] == self.tiling.lanes

    def place_in_q(self) -> tuple[Array, Array]:
        """The flat index of each element of this block's part of `q`, and whether it exists."""
        shape, (heads, dim) = (HEADS, self.tiling.lanes), self.q.shape
        # The barrier keeps the compiler from holding these addresses in registers from first use to last.
        head = spread(lax.optimization_barrier(self.heads(PER_ROW)), shape, 0)
        lane = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=MATRIX)
        return head * dim + lane, (head < heads) & (lane < dim)

    def load_q(self) -> Array:
        if self.is_whole:
            return plgpu.load(self.q.at[pl.ds(self.first_head, HEADS)], layout=MATRIX, optimized=False)
        index, exists = self.place_in_q()
        return self.threads.gather(self.q, index, MATRIX, exists)

    def store_dq(self, dq_ref: Ref, dq: Array) -> None:
        if self.is_whole:
            store(dq_ref.at[pl.ds(self.first_head, HEADS)], dq)
        else:
            index, exists = self.place_in_q()
            self.threads.scatter(dq_ref, index, dq, MATRIX, exists)

    def load_slots(self, tile: Array | int) -> _Slots:
        slot = tile * _SLOTS + plgpu.broadcasted_iota(jnp.int32, (_SLOTS,), 0, layout=PER_ROW)
        exists = slot < self.indices.shape[0]
        keys, dy = (self.threads.gather(ref, slot, PER_ROW, exists) for ref in (self.indices, self.dy))
        return _Slots(jnp.where(exists & (keys >= 0) & (keys < self.limit), keys, -1), dy)

    def fetch(self, slots: _Slots, tile: Array | int) -> None:
        for term in range(self.tiling.operands.kv_terms):
            self.threads.fetch_rows(
                self.k.at[term], slots.keys, self.shared.k.at[rem(tile, self.tiling.stages), term]
            )

    def add_tile(self, u: Array, slots: _Slots, weights: list[Array], k: Ref) -> Array:
        tiling, operands, shape = self.tiling, self.tiling.operands, (_SLOTS, HEADS)
        filled, factor = slots.keys >= 0, slots.dy
        if self.per_unit is not None:
            factor *= self.threads.gather(self.per_unit, slots.keys, PER_ROW, filled)
        keys = [k.at[term] for term in range(operands.kv_terms)]
        q = [self.shared.q.at[term] for term in range(operands.q_terms)]

        # A NaN counts as active, so that it shows.
        active = jnp.where(multiply(keys, [x.transpose((1, 0)) for x in q]) <= 0, 0.0, jnp.float32(1))
        active = active.astype(operands.dtype)
        for term, dy in enumerate(operands.split(jnp.where(filled, slots.dy, 0.0), tiling.factor_terms)):
            self.shared.active[term] = active * spread(dy, shape, 0)
        weighted = [active * spread(term, shape, 1) for term in weights]
        plgpu.commit_smem()
        u = multiply(
            [self.shared.active.at[i].transpose((1, 0)) for i in range(tiling.factor_terms)], keys, u
        )

        done = 0
        for first in range(0, tiling.lanes, BAND):
            rows = multiply(weighted, [x.at[:, first : first + BAND] for x in q])
            rows *= spread(factor, rows.shape, 0)
            limbs = self.sums.shape[1] // tiling.lanes
            for band in [rows] if self.per_unit is None else _fixed_point.encode(rows, limbs, self.terms):
                self.add_band(band, slots.keys, done)
                done += BAND
        return u

    def add_band(self, band: Array, keys: Array, column: int) -> None:
        """Adds to the sums from `column` on. Bands are sent when the buffer is full or the row ends."""
        staged = column % _STAGED_COLUMNS
        if staged == 0:
            self.threads.wait_for_staging()
        store(self.shared.staging.at[:, staged : staged + BAND], band)
        if staged + BAND == _STAGED_COLUMNS or column + BAND == self.sums.shape[1]:
            plgpu.commit_smem()
            self.threads.add_rows(self.sums, keys, column - staged, staged + BAND, self.shared.staging)
