"""The target of the indexer's loss on a GPU: each slot's attention weight, summed over heads.

One block owns up to 128 heads of one query, 64 for each of two warpgroups, so that they share the keys which
a third gathers. Wide keys pass through the ring in pieces. If no log-sum-exp is given, a first sweep over the
slots finds it. In the last, slots are the products' rows, so the sum over heads stays within a thread but for
two shuffles. XLA lists the keys of a chunk's blocks, adds up the units of a list and the slots of a block,
and takes the divergence, on `[T, K]` values. Gathering from L2 bounds it, except with 128 heads a key, where
the tensor cores are about as busy.

The loss is that of the sparse training stage of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core.args.losses import AttentionMassArgs
from jaxops._core.args.sparse import SparseSpec
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks
from jaxops._core.config import config_for
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.softmax import LOG2_E
from jaxops.pallas_kernels.gpu.flash.gatherer import Gatherer, GatherRing
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.launch import launch, load, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.stages import Handoff
from jaxops.pallas_kernels.gpu.lib.tiles import (
    PER_COLUMN,
    PER_ROW,
    Index,
    Ref,
    broadcast_along,
    div,
    rem,
    shared,
)
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.plan import (
    Lists,
    Tables,
    UnitWork,
    refusal,
    too_large,
    without_empty_slots,
)


@dataclasses.dataclass(frozen=True)
class Config:
    chunk_slots: int = 1 << 25
    """The most slots in one chunk, counted once for each unit. Their masses take 128 MiB."""


class _MassTiling(NamedTuple):
    units: int
    """The number of units in one block."""
    pieces: int
    """The number of pieces, each of `width` channels, in which a tile of keys passes through the ring."""
    width: int
    stages: int


def choose_tiling(geometry: SparseGeometry) -> _MassTiling | None:
    operands = geometry.operands
    spans = geometry.lanes // TILE
    for units in (2, 1) if geometry.head_tiles % 2 == 0 else (1,):
        room = operands.card.smem_bytes // (2 * TILE) - units * operands.q_terms * geometry.lanes
        for pieces in (n for n in range(1, spans + 1) if spans % n == 0):
            width = geometry.lanes // pieces
            if (stages := min(room // (operands.kv_terms * width), 4)) >= 3:
                return _MassTiling(units, pieces, width, stages)
    return None


def support(spec: SparseSpec, target: Target) -> Support:
    return Support(
        refusal(target, spec)
        or (None if choose_tiling(SparseGeometry.of(target, spec)) else too_large(target, spec))
    )


def attention_mass(args: AttentionMassArgs, target: Target) -> Array:
    attention = args.attention
    spec = attention.spec
    geometry = SparseGeometry.of(target, spec)
    tables = Tables.of(geometry, attention)
    find_lse = args.lse is None

    def of_chunk(chunk: Chunk) -> Array:
        per_head = geometry.by_unit(
            attention.sinks[None, None] if args.lse is None else chunk.queries_of(args.lse)
        )
        mass = _unit_mass(geometry, tables, Lists.of_chunk(attention, chunk), per_head, target, find_lse)
        lists = attention.lists(chunk)
        by_list = mass.reshape(*lists.indices.shape[:-1], -1, mass.shape[2]).sum(-2)
        return lists.entry_sums(by_list[..., : spec.slots])

    max_queries = max(config_for(Config, target).chunk_slots // (geometry.units * max(spec.slots, TILE)), 1)
    return map_chunks(of_chunk, attention.q.shape, chunk_shape(attention.q.shape, max_queries))


def _unit_mass(
    geometry: SparseGeometry,
    tables: Tables,
    lists: Lists,
    per_head: Array,
    target: Target,
    find_lse: bool,
) -> Array:
    """Returns `Σ exp(logit - lse)` over each unit's heads, as `[n, units, slots]`.

    It is undefined in an empty slot. `per_head` is the log-sum-exp by unit, or with `find_lse` the sinks,
    laid out as those of one query.
    """
    num_queries, *_, num_slots = lists.rows.shape
    tiling = choose_tiling(geometry)
    operands = geometry.operands
    assert tiling is not None

    def kernel(
        tables: Tables, lists: Lists, per_head: Ref, mass: Ref, ring: GatherRing, transposed_lse: Ref
    ) -> None:
        index = lax.axis_index("warpgroup")
        first = lax.axis_index("block") * tiling.units

        def of(unit: Index) -> _Warpgroup:
            work = UnitWork(geometry, tables, lists, first + unit)
            return _Warpgroup(work, ring, tiling, sweeps=1 + find_lse)

        def consume() -> None:
            this = of(index)
            q = ring.q.at[index]
            query, _, unit = this.work.place
            this.work.fetch_heads(tables.q, q)
            operands.wait_for_fetches()
            if find_lse:
                lse = this.find_lse(q, per_head.at[0, unit], transposed_lse.at[index])
            else:
                lse = this.work.load_per_head(per_head.at[query, unit], PER_COLUMN, jnp.inf) * LOG2_E
            this.sum_heads(q, lse, mass.at[query, unit])

        lax.cond(index == tiling.units, lambda: of(0).run(), consume)

    ring = GatherRing(
        geometry.buffer(tiling.units, operands.q_terms, geometry.lanes),
        [geometry.buffer(tiling.stages, operands.kv_terms, tiling.width)],
        [],
        [Handoff.scratch(tiling.stages, tiling.units)],
    )
    return launch(
        kernel,
        name="attention_mass",
        target=target,
        blocks=num_queries * geometry.units // tiling.units,
        out_type=jax.ShapeDtypeStruct((num_queries, geometry.units, num_slots), jnp.float32),
        scratch_types=(ring, shared((tiling.units, TILE), jnp.float32)),
        num_threads=tiling.units + 1,
        thread_name="warpgroup",
        approx_math=operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, per_head)


@dataclasses.dataclass(frozen=True)
class _Warpgroup(Gatherer):
    """A warpgroup of either role: `run` gathers, and the other methods multiply.

    A step of the ring is one piece of one tile of slots.
    """

    work: UnitWork
    tiling: _MassTiling
    sweeps: int

    def steps(self) -> Array:
        return self.work.tiles() * (self.sweeps * self.tiling.pieces)

    def load_slots(self, step: Index) -> Array:
        tile = div(step, self.tiling.pieces)
        tiles = self.work.tiles()
        return self.work.load_slots(jnp.where(tile < tiles, tile, tile - tiles))

    def fetch(self, step: Array, part: int, slots: Array) -> None:
        columns = pl.ds(rem(step, self.tiling.pieces) * self.tiling.width, self.tiling.width)
        self.work.fetch_slots(slots, self.ring.at(step), columns)

    def logits(self, q: Ref, tile: Array, steps: Array, heads_first: bool) -> Array:
        """Returns a tile's logits in base 2. `tile` keeps counting from one sweep to the next."""
        multiply = self.work.operands.multiply
        (handoff,) = self.ring.handoffs
        products = None
        for piece in range(self.tiling.pieces):
            step = tile * self.tiling.pieces + piece
            first = piece * self.tiling.width
            handoff.wait(step)
            heads = terms_of(q, slice(first, first + self.tiling.width), transposed=not heads_first)
            keys = terms_of(self.ring.at(step)[0], transposed=heads_first)
            products = multiply(heads, keys, products) if heads_first else multiply(keys, heads, products)
            handoff.release(step, steps)
        assert products is not None
        scale = self.work.tables.logit_scale[self.work.group] * LOG2_E
        return scaled_logits(products, scale, self.work.geometry.soft_cap)

    def find_lse(self, q: Ref, sinks_ref: Ref, transposed_lse: Ref) -> Array:
        """Returns the log-sum-exp in base 2, with heads as columns. It is inf for a head of padding."""
        work = self.work
        steps = self.steps()

        def add(tile: Array, softmax: Softmax) -> Softmax:
            slots = work.load_slots(tile, layout=PER_COLUMN)
            return softmax.add(without_empty_slots(self.logits(q, tile, steps, heads_first=True), slots))[0]

        sinks = work.load_per_head(sinks_ref, PER_ROW, 0.0)
        softmax = lax.fori_loop(jnp.int32(0), work.tiles(), add, Softmax.start(sinks))
        # The result is held by row and is needed by column, so it passes through shared memory.
        lse = softmax.running_max + jnp.log(softmax.denominator) * LOG2_E
        store(transposed_lse, jnp.where(work.heads(PER_ROW)[1], lse, jnp.inf))
        work.threads.sync()
        return load(transposed_lse, PER_COLUMN)

    def sum_heads(self, q: Ref, lse: Array, mass_ref: Ref) -> None:
        tiles = self.work.tiles()
        steps = self.steps()

        @pl.loop(0, tiles)
        def _(tile: Array) -> None:
            logits = self.logits(q, tile + (self.sweeps - 1) * tiles, steps, heads_first=False)
            weights = jnp.exp2(logits - broadcast_along(lse, logits.shape, 1))
            store(mass_ref.at[pl.ds(tile * TILE, TILE)], weights.sum(axis=1))
