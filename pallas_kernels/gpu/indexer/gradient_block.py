"""What one block of the indexer's backward kernel does: 64 heads of one query, 64 slots at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core import fixed_point
from jaxops._core.sizes import round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.lib.copy_pipeline import CopyRing
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load, store
from jaxops.pallas_kernels.gpu.lib.operands import Operands, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    Index,
    Ref,
    broadcast_along,
    keep,
    rem,
    shared,
    swizzled,
)

State = TypeVar("State")
_Column = TypeVar("_Column", int, Array)
SLOTS = HEADS = 64  # Each is the rows of one of the products.
BAND = 64  # The columns of `dk` that are in registers at once. Each limb of each band has its own sums.
_STAGED_COLUMNS = 128
_STAGING = (SLOTS, _STAGED_COLUMNS + 8)  # The spare columns spread rows over the banks.


@dataclasses.dataclass(frozen=True)
class GradTiling:
    """The operand types and the padded width of the backward kernel, and the depth of its ring of keys."""

    operands: Operands
    factor_terms: int
    """The number of 16-bit terms that the heads' weights are split into."""
    lanes: int
    stages: int

    @classmethod
    def choose(cls, target: Target, q: Shaped, k: Shaped, weights: DTypeLike) -> "GradTiling | None":
        # A gradient can be too small for float16.
        operands = Operands.of(target, q.dtype, k.dtype, k.dtype, allow_float16=False)
        factor_terms = max(operands.q_terms, operands.kv_terms, 1 if weights == jnp.bfloat16 else 2)
        candidates = (cls(operands, factor_terms, round_up(q.shape[3], 64), stages) for stages in (2, 1))
        return next((x for x in candidates if x.smem_bytes <= operands.card.smem_bytes), None)

    @property
    def dy_terms(self) -> int:
        """The terms of `dy`. It adds up to about 0, which cancels an offset that the keys share.

        Rounded to one term, it would not.
        """
        return max(self.factor_terms, 2)

    @property
    def adds_in_bulk(self) -> bool:
        """Whether rows of `dk` go to their sums from shared memory, as Hopper can, or from the registers."""
        return not self.operands.card.portable

    @property
    def smem_bytes(self) -> int:
        rows = self.operands.q_terms * HEADS + self.stages * self.operands.kv_terms * SLOTS
        staging = 4 * math.prod(_STAGING) * self.adds_in_bulk
        return 2 * rows * self.lanes + 2 * self.dy_terms * SLOTS * HEADS + staging


class IndexerGradScratch(NamedTuple):
    """The shared memory of one block."""

    q: Ref
    k: Ref
    active: Ref | None
    """This holds `dy` where `z > 0` and 0 elsewhere, as `[terms, slots, heads]`."""
    staging: Ref | None

    @classmethod
    def scratch(cls, tiling: GradTiling, sums_dtype: DTypeLike | None = None) -> "IndexerGradScratch":
        """Describes the buffers. Without `sums_dtype`, there are only those that `measure` needs."""
        operands = tiling.operands
        return cls(
            swizzled((operands.q_terms, HEADS, tiling.lanes), operands.dtype),
            swizzled((tiling.stages, operands.kv_terms, SLOTS, tiling.lanes), operands.dtype),
            swizzled((tiling.dy_terms, SLOTS, HEADS), operands.dtype) if sums_dtype is not None else None,
            shared(_STAGING, sums_dtype) if sums_dtype is not None and tiling.adds_in_bulk else None,
        )


class _Slots(NamedTuple):
    """A tile of slots, in `PER_ROW`."""

    keys: Array
    """Each slot's key, or -1 if it is empty."""
    dy: Array


@dataclasses.dataclass(frozen=True)
class GradBlock:
    """One block's refs, already narrowed to its query. `z` is a head's product `q · k` before the ReLU."""

    tiling: GradTiling
    shared: IndexerGradScratch
    q: Ref
    weights: Ref
    indices: Ref
    dy: Ref
    k: Ref
    limit: Array
    first_head: Array
    target_sums: Ref | None = None
    per_unit: Ref | None = None
    terms: int = 0
    """The most terms that are added to one integer sum."""

    @property
    def threads(self) -> ModuleType:
        return self.tiling.operands.threads

    @property
    def sums(self) -> Ref:
        assert self.target_sums is not None, "`measure` has no sums"
        return self.target_sums

    def run(self, dq_ref: Ref, dweights_ref: Ref) -> None:
        shape = (HEADS, self.tiling.lanes)
        u = self.fold(self.add_tile, lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX))

        # A query with no filled slot may be padding that holds NaN.
        dq = jnp.where(u == 0, 0.0, u * broadcast_along(self.load_weights(PER_ROW), shape, 0))
        self.store_dq(dq_ref, dq.astype(dq_ref.dtype))
        dweights = jnp.where(u == 0, 0.0, u * self.load_q().astype(jnp.float32)).sum(axis=1)
        head = self.heads(PER_ROW)
        self.threads.scatter(dweights_ref, head, dweights, PER_ROW, head < self.q.shape[0])
        self.tiling.operands.wait_for_fetches()
        if self.tiling.adds_in_bulk:
            self.threads.wait_for_additions()

    def measure(self, sizes_ref: Ref) -> None:
        """Stores the largest element of each slot's row of `dk`, before it is multiplied by `dy`."""

        def measure_tile(tile: Array, slots: _Slots, weights: list[Array], k: Ref, _: None) -> None:
            weighted = self.weighted(self.find_active(k), weights)
            bands = (self.band(weighted, i) for i in range(self.tiling.lanes // BAND))
            size = functools.reduce(jnp.maximum, (jnp.abs(rows).max(axis=1) for rows in bands))
            store(sizes_ref.at[pl.ds(tile * SLOTS, SLOTS)], size.astype(sizes_ref.dtype))

        self.fold(measure_tile, lambda: None)
        self.tiling.operands.wait_for_fetches()

    def fold(
        self, step: Callable[[Array, _Slots, list[Array], Ref, State], State], start: Callable[[], State]
    ) -> State:
        """Folds `step(tile, its slots, the weights' terms, its keys, state)`, fetching ahead."""
        tiling = self.tiling
        operands = self.tiling.operands
        first = self.load_slots(0)
        copies = CopyRing(operands, tiling.stages, operands.commit)
        copies.start(lambda tile: self.fetch(first, tile))
        for term, part in enumerate(operands.split(self.load_q(), operands.q_terms)):
            self.shared.q[term] = part
        weights = operands.split(self.load_weights(PER_COLUMN), tiling.factor_terms)

        def body(tile: Array, carry: tuple[State, _Slots, _Slots]) -> tuple[State, _Slots, _Slots]:
            state, slots, following = carry
            later = self.load_slots(tile + 2)
            copies.advance(lambda: self.fetch(following if copies.ahead else slots, tile + copies.ahead))
            state = step(tile, slots, weights, self.shared.k.at[rem(tile, tiling.stages)], state)
            return state, following, later

        num_tiles = pl.cdiv(self.indices.shape[0], SLOTS)
        return lax.fori_loop(0, num_tiles, body, (start(), first, self.load_slots(1)))[0]

    def heads(self, layout: RegisterLayout) -> Array:
        return self.first_head + plgpu.broadcasted_iota(jnp.int32, (HEADS,), 0, layout=layout)

    def load_weights(self, layout: RegisterLayout) -> Array:
        return self.threads.gather(
            self.weights, self.heads(layout), layout, self.heads(layout) < self.q.shape[0]
        )

    @property
    def is_whole(self) -> bool:
        return self.q.shape[0] % HEADS == 0 and self.q.shape[1] == self.tiling.lanes

    def place_in_q(self) -> tuple[Array, Array]:
        """Returns the flat index of each element of this block's part of `q`, and whether it exists."""
        shape = (HEADS, self.tiling.lanes)
        num_heads, dim = self.q.shape
        # The barrier keeps the compiler from holding these addresses in registers from first use to last.
        head = broadcast_along(lax.optimization_barrier(self.heads(PER_ROW)), shape, 0)
        lane = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=MATRIX)
        return head * dim + lane, (head < num_heads) & (lane < dim)

    def load_q(self) -> Array:
        if self.is_whole:
            return load(self.q.at[pl.ds(self.first_head, HEADS)], MATRIX)
        index, exists = self.place_in_q()
        return self.threads.gather(self.q, index, MATRIX, exists)

    def store_dq(self, dq_ref: Ref, dq: Array) -> None:
        if self.is_whole:
            store(dq_ref.at[pl.ds(self.first_head, HEADS)], dq)
        else:
            index, exists = self.place_in_q()
            self.threads.scatter(dq_ref, index, dq, MATRIX, exists)

    def load_slots(self, tile: Array | int) -> _Slots:
        slot = tile * SLOTS + plgpu.broadcasted_iota(jnp.int32, (SLOTS,), 0, layout=PER_ROW)
        exists = slot < self.indices.shape[0]
        keys, dy = (self.threads.gather(ref, slot, PER_ROW, exists) for ref in (self.indices, self.dy))
        return _Slots(jnp.where(exists & (keys >= 0) & (keys < self.limit), keys, -1), dy)

    def fetch(self, slots: _Slots, tile: Array | int) -> None:
        for term in range(self.tiling.operands.kv_terms):
            self.threads.fetch_rows(
                self.k.at[term], slots.keys, self.shared.k.at[rem(tile, self.tiling.stages), term]
            )

    def find_active(self, k: Ref) -> Array:
        """Returns `[slots, heads]` with 1 where `z > 0`. A NaN counts as active, so that it shows."""
        z = self.tiling.operands.multiply(terms_of(k), terms_of(self.shared.q, transposed=True))
        return jnp.where(z <= 0, 0.0, jnp.float32(1)).astype(self.tiling.operands.dtype)

    def weighted(self, active: Array, weights: list[Array]) -> list[Array]:
        return [active * broadcast_along(term, active.shape, 1) for term in weights]

    def band(self, weighted: list[Array], index: Index) -> Array:
        """Returns a band of columns of each slot's `Σ_h active * weights * q`."""
        return self.tiling.operands.multiply(weighted, terms_of(self.shared.q, pl.ds(index * BAND, BAND)))

    def add_tile(self, _: Array, slots: _Slots, weights: list[Array], k: Ref, u: Array) -> Array:
        tiling = self.tiling
        assert self.shared.active is not None
        filled = slots.keys >= 0
        per_unit = (
            None if self.per_unit is None else self.threads.gather(self.per_unit, slots.keys, PER_ROW, filled)
        )
        active = self.find_active(k)
        for term, dy in enumerate(tiling.operands.split(jnp.where(filled, slots.dy, 0.0), tiling.dy_terms)):
            self.shared.active[term] = active * broadcast_along(dy, active.shape, 0)
        tiling.operands.commit()
        u = self.tiling.operands.multiply(terms_of(self.shared.active, transposed=True), terms_of(k), u)

        limbs = self.sums.shape[1] // tiling.lanes
        weighted = self.weighted(active, weights)

        def add(send: Callable[[Array, Array, _Column], None], index: _Column) -> None:
            rows = self.band(weighted, index)
            parts = [rows * broadcast_along(slots.dy, rows.shape, 0)]
            if per_unit is not None:  # Multiplied in this order, since `dy * per_unit` can overflow.
                parts = fixed_point.encode(
                    parts[0] * broadcast_along(per_unit, rows.shape, 0), limbs, self.terms
                )
            for limb, band in enumerate(parts):
                send(band, slots.keys, (index * limbs + limb) * BAND)

        if tiling.adds_in_bulk:
            for index in range(tiling.lanes // BAND):
                add(self.stage_band, index)
        else:  # If this loop were unrolled, ptxas would hold several bands at once, and spill.
            pl.loop(0, tiling.lanes // BAND)(functools.partial(add, self.add_band))
        return u

    def add_band(self, band: Array, keys: Array, column: Array) -> None:
        """Adds to the sums from `column` on. An empty slot adds zeros, to a row that few others choose."""
        spare = rem(plgpu.broadcasted_iota(jnp.int32, (SLOTS,), 0, layout=PER_ROW), self.sums.shape[0])
        band = keep(broadcast_along(keys, band.shape, 0) >= 0, band)
        rows = jnp.where(keys >= 0, keys, spare)
        self.threads.add_pairs(self.sums.at[:, pl.ds(column, BAND)], rows, band, portable=True)

    def stage_band(self, band: Array, keys: Array, column: int) -> None:
        """Does `add_band` in bulk. Bands are sent when the buffer is full or the row ends."""
        assert self.shared.staging is not None
        staged = column % _STAGED_COLUMNS
        if staged == 0:
            self.threads.wait_for_staging()
        store(self.shared.staging.at[:, staged : staged + BAND], band)
        if staged + BAND == _STAGED_COLUMNS or column + BAND == self.sums.shape[1]:
            plgpu.commit_smem()
            self.threads.add_rows(self.sums, keys, column - staged, staged + BAND, self.shared.staging)
