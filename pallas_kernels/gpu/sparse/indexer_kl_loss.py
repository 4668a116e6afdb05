"""The target of the indexer's loss for Hopper: each slot's attention weight, summed over heads.

One block owns up to 128 heads of one query, 64 for each of two warpgroups, so that they share the keys which
a third gathers. Wide keys pass through the ring in pieces. If no log-sum-exp is given, a first sweep over the
slots finds it. In the last, slots take wgmma's M axis, so the sum over heads stays within a thread but for
two shuffles. XLA adds the units of a query and takes the divergence, on `[T, K]` values. Gathering from L2
bounds it, except with 128 heads a key, where the tensor cores are about as busy.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.losses import AttentionMassArgs
from jaxops._core.args.sparse import SparseSpec
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks
from jaxops._core.config import config_for
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.lib.launch import launch, store, threads_for
from jaxops.pallas_kernels.gpu.lib.operands import multiply, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import PER_COLUMN, PER_ROW, SMEM_BYTES, Index, Ref, div, rem, spread
from jaxops.pallas_kernels.gpu.sparse.gatherer import Gatherer, Ring
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, Geometry, Lists, Tables, Work, refusal, too_large


@dataclasses.dataclass(frozen=True)
class Config:
    chunk_slots: int = 1 << 25
    """Counted once for each unit: 128 MiB."""


class Tiling(NamedTuple):
    units: int
    """Of one block."""
    pieces: int
    width: int
    stages: int


def choose_tiling(geometry: Geometry) -> Tiling | None:
    operands, spans = geometry.operands, geometry.lanes // TILE
    for units in (2, 1) if geometry.head_tiles % 2 == 0 else (1,):
        room = SMEM_BYTES // (2 * TILE) - units * operands.q_terms * geometry.lanes
        for pieces in (n for n in range(1, spans + 1) if spans % n == 0):
            width = geometry.lanes // pieces
            if (stages := min(room // (operands.kv_terms * width), 4)) >= 3:
                return Tiling(units, pieces, width, stages)
    return None


def support(spec: SparseSpec, target: Target) -> Support:
    return Support(refusal(target, spec) or (None if choose_tiling(Geometry.of(spec)) else too_large(spec)))


def attention_mass(args: AttentionMassArgs, target: Target) -> Array:
    heads = args.attention.spec
    geometry = Geometry.of(heads)
    tables = Tables.of(geometry, args.attention)

    def of_chunk(chunk: Chunk) -> Array:
        per_head = geometry.by_unit(
            args.attention.sinks[None, None] if args.lse is None else chunk.queries_of(args.lse)
        )
        mass = _unit_mass(
            geometry, tables, Lists.of_chunk(args.attention, chunk), per_head, target, args.lse is None
        )
        return mass.sum(1).reshape(*chunk.shape, -1)[..., : heads.slots]

    most = max(config_for(Config, target).chunk_slots // (geometry.units * max(heads.slots, TILE)), 1)
    return map_chunks(of_chunk, args.attention.q.shape, chunk_shape(args.attention.q.shape, most))


def _unit_mass(
    geometry: Geometry, tables: Tables, lists: Lists, per_head: Array, target: Target, find_lse: bool
) -> Array:
    """`[n, units, slots]`: `Σ exp(logit - lse)` over each unit's heads. It is undefined in an empty slot.

    `per_head` is the log-sum-exp by unit, or with `find_lse` the sinks, as those of one query.
    """
    (queries, _, slots), tiling, operands = lists.rows.shape, choose_tiling(geometry), geometry.operands
    assert tiling is not None

    def kernel(tables: Tables, lists: Lists, per_head: Ref, mass: Ref, ring: Ring, turned: Ref) -> None:
        index, first = lax.axis_index("warpgroup"), lax.axis_index("block") * tiling.units

        def of(unit: Index) -> _Warpgroup:
            work = Work(geometry, threads_for(target), tables, lists, first + unit)
            return _Warpgroup(work, ring, tiling, sweeps=1 + find_lse)

        def consume() -> None:
            this, q = of(index), ring.q.at[index]
            query, _, unit = this.work.place
            if find_lse:
                lse = this.find_lse(q, per_head.at[0, unit], turned.at[index])
            else:
                lse = this.work.load_per_head(per_head.at[query, unit], PER_COLUMN, jnp.inf) * LOG2_E
            this.sum_heads(q, lse, mass.at[query, unit])

        lax.cond(index == tiling.units, lambda: of(0).run(), consume)

    ring = Ring(
        geometry.buffer(tiling.units, operands.q_terms, geometry.lanes),
        [geometry.buffer(tiling.stages, operands.kv_terms, tiling.width)],
        [],
        plgpu.Barrier(num_barriers=tiling.stages),
        plgpu.Barrier(num_arrivals=tiling.units, num_barriers=tiling.stages),
    )
    return launch(
        kernel,
        name="attention_mass",
        target=target,
        blocks=queries * geometry.units // tiling.units,
        out_type=jax.ShapeDtypeStruct((queries, geometry.units, slots), jnp.float32),
        scratch_types=(ring, plgpu.SMEM((tiling.units, TILE), jnp.float32)),
        num_threads=tiling.units + 1,
        thread_name="warpgroup",
        approx_math=operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, per_head)


@dataclasses.dataclass(frozen=True)
class _Warpgroup(Gatherer):
    """A step of the ring is one piece of one tile of slots. `run` gathers, and the rest multiplies."""

    tiling: Tiling
    sweeps: int

    def steps(self) -> Array:
        return self.work.tiles() * (self.sweeps * self.tiling.pieces)

    def fetch_queries(self) -> None:
        for unit in range(self.tiling.units):
            work = dataclasses.replace(self.work, item=self.work.item + unit)
            work.fetch_heads(work.tables.q, self.ring.q.at[unit])

    def load_slots(self, step: Index) -> Array:
        tile, tiles = div(step, self.tiling.pieces), self.work.tiles()
        return self.work.load_slots(jnp.where(tile < tiles, tile, tile - tiles))

    def fetch(self, step: Array, slots: Array) -> None:
        columns = pl.ds(rem(step, self.tiling.pieces) * self.tiling.width, self.tiling.width)
        self.work.fetch_slots(slots, self.ring.at(step), columns)

    def logits(self, q: Ref, tile: Array, steps: Array, heads_first: bool) -> Array:
        """In base 2. `tile` counts on through the sweeps."""
        total: Any = None
        for piece in range(self.tiling.pieces):
            step, first = tile * self.tiling.pieces + piece, piece * self.tiling.width
            self.ring.wait(step)
            heads = terms_of(q, slice(first, first + self.tiling.width), transposed=not heads_first)
            keys = terms_of(self.ring.at(step)[0], transposed=heads_first)
            total = multiply(heads, keys, total) if heads_first else multiply(keys, heads, total)
            self.ring.release(step, steps)
        return total * (self.work.tables.logit_scale[self.work.group] * LOG2_E)

    def find_lse(self, q: Ref, sinks_ref: Ref, turned: Ref) -> Array:
        """In base 2, with heads as columns. It is inf for a head of padding."""
        work, steps = self.work, self.steps()

        def add(tile: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            slots, logits = work.load_slots(tile, PER_COLUMN), self.logits(q, tile, steps, heads_first=True)
            logits += spread(jnp.where(slots >= 0, 0.0, jnp.float32(-jnp.inf)), logits.shape, 1)
            top = jnp.maximum(state[0], logits.max(axis=1))
            weights = jnp.exp2(logits - spread(top, logits.shape, 0))
            return top, state[1] * jnp.exp2(state[0] - top) + weights.sum(axis=1)

        sinks = work.load_per_head(sinks_ref, PER_ROW, 0.0) * LOG2_E
        top = jnp.maximum(sinks, FLOOR)
        top, total = lax.fori_loop(jnp.int32(0), work.tiles(), add, (top, jnp.exp2(sinks - top)))
        store(turned, jnp.where(work.heads(PER_ROW)[1], top + jnp.log(total) * LOG2_E, jnp.inf))
        work.threads.sync()
        return plgpu.load(turned, layout=PER_COLUMN, optimized=False)

    def sum_heads(self, q: Ref, lse: Array, mass_ref: Ref) -> None:
        tiles, steps = self.work.tiles(), self.steps()

        @pl.loop(0, tiles)
        def _(tile: Array) -> None:
            logits = self.logits(q, tile + (self.sweeps - 1) * tiles, steps, heads_first=False)
            weights = jnp.exp2(logits - spread(lse, logits.shape, 1))
            store(mass_ref.at[pl.ds(tile * TILE, TILE)], weights.sum(axis=1))
