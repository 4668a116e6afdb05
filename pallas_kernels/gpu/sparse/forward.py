"""The kernel of sparse attention's forward pass, for arrays and for pages.

`sparse_attention` gives its plan. A block's warpgroups are a gatherer, a scorer that runs the online softmax
and, if the values are wide, two helpers that accumulate the output.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.config import config_for, setting
from jaxops._core.target import Target
from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.lib.launch import launch, multiprocessors, store, threads_for
from jaxops.pallas_kernels.gpu.lib.operands import multiply, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_COLUMN, PER_ROW, Ref, broadcast_along
from jaxops.pallas_kernels.gpu.sparse.gatherer import Gatherer, GatherRing, choose_stages
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, Lists, SparseGeometry, Tables, UnitWork

_WIDEST = 256  # The channels of the output that one warpgroup's registers hold.
# Four warpgroups start with 128 registers each.
_REGISTERS = {"gatherer": 56, "scorer": 104, "helper": 176}


@dataclasses.dataclass(frozen=True)
class Config:
    waves: int = setting("waves", 1, (1, 2, 4))
    """The slots of few queries are cut into parts until the blocks fill the GPU this many times."""


def _helpers(geometry: SparseGeometry) -> int:
    return 0 if geometry.value_lanes <= _WIDEST else 2


def stages(geometry: SparseGeometry) -> int:
    """Returns the depth of the gather's ring, or 0 if the kernel does not fit."""
    handover = 2 * geometry.operands.q_terms * TILE * TILE if _helpers(geometry) else 0
    return choose_stages(geometry, handover) if geometry.value_lanes <= 2 * _WIDEST else 0


def choose_parts(geometry: SparseGeometry, num_queries: int, target: Target) -> int:
    """Returns into how many parts, of two tiles or more, to cut the slots so that the GPU is full."""
    tiles = pl.cdiv(geometry.spec.slots, TILE)
    blocks = config_for(Config, target).waves * multiprocessors(target)
    max_parts = max(min(blocks // (num_queries * geometry.units), tiles // 2), 1)
    return pl.cdiv(tiles, pl.cdiv(tiles, max_parts))


def attend(
    geometry: SparseGeometry,
    tables: Tables,
    lists: Lists,
    v_scale: Array,
    sinks: Array,
    target: Target,
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, both laid out by unit."""
    num_queries, parts, _ = lists.rows.shape
    helpers = _helpers(geometry)
    shape = (num_queries, parts, geometry.units, geometry.unit_heads)
    dtype = geometry.spec.q_dtype
    # A sink counts once, in the first part.
    sinks = jnp.where(jnp.arange(parts)[:, None, None] == 0, geometry.by_unit(sinks[None, None]), -jnp.inf)
    results = [
        jax.ShapeDtypeStruct(shape, jnp.float32),
        jax.ShapeDtypeStruct((*shape, geometry.value_lanes), dtype if parts == 1 else jnp.float32),
    ]

    def kernel(tables: Tables, lists: Lists, v_scale: Ref, sinks: Ref, *refs: Any) -> None:
        work = UnitWork(geometry, threads_for(target), tables, lists, lax.axis_index("block"))
        lse, out, ring, *handover = refs
        block = _Block(work, ring, next(iter(handover), None), v_scale, sinks, lse, out)
        roles = [("gatherer", Gatherer(work, ring).run), ("scorer", block.score)]
        roles += [("helper", functools.partial(block.help, i * _WIDEST)) for i in range(helpers)]
        for index, (role, run) in enumerate(roles):

            @pl.when(lax.axis_index("warpgroup") == index)
            def _(registers: int = _REGISTERS[role], run: Callable[[], None] = run) -> None:
                if helpers:
                    plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
                run()

    ring = GatherRing.scratch(geometry, stages(geometry), readers=helpers or 1)
    lse, out = launch(
        kernel,
        name="sparse_attention",
        target=target,
        blocks=math.prod(shape[:3]),
        out_type=results,
        scratch_types=(ring, _Handover.scratch(geometry)) if helpers else (ring,),
        num_threads=2 + helpers,
        thread_name="warpgroup",
        approx_math=geometry.operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, v_scale, sinks)
    if parts == 1:
        return out[:, 0], lse[:, 0]
    merged_lse = jax.nn.logsumexp(lse, 1)
    share = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - merged_lse[:, None]))
    return (out * share[..., None]).sum(1).astype(dtype), merged_lse


class _Handover(NamedTuple):
    """What the scorer gives the helpers for each tile.

    `factor` is the tile's rescale factor, and after the last tile it is the normaliser.
    """

    weights: Ref
    factor: Ref
    offered: Ref
    taken: Ref

    @classmethod
    def scratch(cls, geometry: SparseGeometry) -> "_Handover":
        weights = geometry.buffer(geometry.operands.q_terms, TILE)
        factor = plgpu.SMEM((TILE,), jnp.float32)
        return cls(weights, factor, plgpu.Barrier(), plgpu.Barrier(num_arrivals=2))

    def offer(self, tile: Array, factor: Array, weights: list[Array]) -> None:
        pl.when(tile > 0)(lambda: plgpu.barrier_wait(self.taken))
        store(self.factor, factor)
        for term, part in enumerate(weights):
            self.weights[term] = part
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.offered)

    def take(self) -> Array:
        plgpu.barrier_wait(self.offered)
        return plgpu.load(self.factor, layout=PER_ROW, optimized=False)


@dataclasses.dataclass(frozen=True)
class _Block:
    work: UnitWork
    ring: GatherRing
    handover: _Handover | None
    v_scale: Ref
    sinks: Ref
    lse: Ref
    out: Ref

    def score(self) -> None:
        """Runs the online softmax in base 2, which is what the hardware exponentiates."""
        work = self.work
        operands = self.work.geometry.operands
        tiles = self.work.tiles()
        scale = work.tables.logit_scale[work.group] * LOG2_E
        columns = slice(0, work.geometry.value_lanes)

        def step(tile: Array, state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            previous_max, denominator, out = state
            slots = work.load_slots(tile, PER_COLUMN)
            self.ring.wait(tile)
            logits = multiply(terms_of(self.ring.q), terms_of(self.ring.at(tile)[0], transposed=True))
            logits = logits * scale + broadcast_along(
                jnp.where(slots >= 0, 0.0, jnp.float32(-jnp.inf)), logits.shape, 1
            )
            running_max = jnp.maximum(previous_max, logits.max(axis=1))
            rescale = jnp.exp2(previous_max - running_max)
            weights = jnp.exp2(logits - broadcast_along(running_max, logits.shape, 0))
            denominator = denominator * rescale + weights.sum(axis=1)
            terms = operands.split(weights, operands.q_terms)
            if self.handover:
                self.handover.offer(tile, rescale, terms)
                return running_max, denominator, None
            out = self.add_values(out, rescale, terms, tile, columns)
            self.ring.release(tile, tiles)
            return running_max, denominator, out

        sinks = work.load_per_head(self.sinks.at[work.place[1:]], PER_ROW, 0.0) * LOG2_E
        running_max = jnp.maximum(sinks, FLOOR)
        out = None if self.handover else _zeros(columns)
        running_max, denominator, out = lax.fori_loop(
            jnp.int32(0), tiles, step, (running_max, jnp.exp2(sinks - running_max), out)
        )

        factor = jnp.where(denominator == 0, 0.0, self.v_scale[work.group] / denominator)
        if self.handover:
            self.handover.offer(tiles, factor, [])
        else:
            self.write(out, factor, columns)
        head, exists = work.heads(PER_ROW)
        work.threads.scatter(
            self.lse.at[work.place], head, running_max * (1 / LOG2_E) + jnp.log(denominator), PER_ROW, exists
        )

    def help(self, first: int) -> None:
        """Accumulates the output's channels from `first` on."""
        handover = self.handover
        tiles = self.work.tiles()
        assert handover is not None
        # In halves, since no instruction may name more registers than a warpgroup starts with.
        stop = min(first + _WIDEST, self.work.geometry.value_lanes)
        half = _WIDEST // 2
        halves = [slice(start, min(start + half, stop)) for start in range(first, stop, half)]

        def step(tile: Array, out: list[Array]) -> list[Array]:
            rescale = handover.take()
            weights = terms_of(handover.weights)
            out = [self.add_values(x, rescale, weights, tile, at) for x, at in zip(out, halves, strict=True)]
            plgpu.barrier_arrive(handover.taken)
            self.ring.release(tile, tiles)
            return out

        out = lax.fori_loop(jnp.int32(0), tiles, step, list(map(_zeros, halves)))
        factor = handover.take()
        for values, columns in zip(out, halves, strict=True):
            self.write(values, factor, columns)

    def add_values(
        self, out: Array, rescale: Array, weights: list[Any], tile: Array, columns: slice
    ) -> Array:
        return multiply(
            weights, terms_of(self.ring.at(tile)[-1], columns), out * broadcast_along(rescale, out.shape, 0)
        )

    def write(self, out: Array, factor: Array, columns: slice) -> None:
        values = (out * broadcast_along(factor, out.shape, 0)).astype(self.out.dtype)
        self.work.threads.store_first_rows(self.out.at[(*self.work.place, slice(None), columns)], values)


def _zeros(columns: slice) -> Array:
    return plgpu.layout_cast(jnp.zeros((TILE, columns.stop - columns.start), jnp.float32), MATRIX)
