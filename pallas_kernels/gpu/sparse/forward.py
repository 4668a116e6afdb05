"""The kernel of sparse attention's forward pass."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.config import config_for, setting
from jaxops._core.sizes import ceil_div
from jaxops._core.target import Target
from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.lib.launch import launch, multiprocessors, store, threads_for
from jaxops.pallas_kernels.gpu.lib.operands import multiply, terms_of
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_COLUMN, PER_ROW, Ref, spread
from jaxops.pallas_kernels.gpu.sparse.gatherer import Gatherer, Ring, choose_stages
from jaxops.pallas_kernels.gpu.sparse.plan import TILE, Geometry, Lists, Tables, Work

_WIDEST = 256  # The channels of the output that one warpgroup's registers hold.
# Four warpgroups start with 128 registers each.
_REGISTERS = {"gatherer": 56, "scorer": 104, "helper": 176}


@dataclasses.dataclass(frozen=True)
class Config:
    waves: int = setting("waves", 1, (1, 2, 4))
    """Of blocks, up to which the slots of few queries are cut into parts."""


def _helpers(geometry: Geometry) -> int:
    return 0 if geometry.value_lanes <= _WIDEST else 2


def stages(geometry: Geometry) -> int:
    """0 if the kernel does not fit."""
    handover = 2 * geometry.operands.q_terms * TILE * TILE if _helpers(geometry) else 0
    return choose_stages(geometry, handover) if geometry.value_lanes <= 2 * _WIDEST else 0


def choose_parts(geometry: Geometry, queries: int, target: Target) -> int:
    """Into how many parts, of two tiles or more, to cut the slots so that few queries fill the GPU."""
    tiles = ceil_div(geometry.heads.slots, TILE)
    blocks = config_for(Config, target).waves * multiprocessors(target)
    most = max(min(blocks // (queries * geometry.units), tiles // 2), 1)
    return ceil_div(tiles, ceil_div(tiles, most))


def attend(
    geometry: Geometry, tables: Tables, lists: Lists, v_scale: Array, sinks: Array, target: Target
) -> tuple[Array, Array]:
    """The output and the log-sum-exp, by unit."""
    (queries, parts, _), helpers = lists.rows.shape, _helpers(geometry)
    shape, dtype = (queries, parts, geometry.units, geometry.unit_heads), geometry.heads.q_dtype
    # A sink counts once, in the first part.
    sinks = jnp.where(jnp.arange(parts)[:, None, None] == 0, geometry.by_unit(sinks[None, None]), -jnp.inf)
    results = [
        jax.ShapeDtypeStruct(shape, jnp.float32),
        jax.ShapeDtypeStruct((*shape, geometry.value_lanes), dtype if parts == 1 else jnp.float32),
    ]

    def kernel(tables: Tables, lists: Lists, v_scale: Ref, sinks: Ref, *refs: Any) -> None:
        work = Work(geometry, threads_for(target), tables, lists, lax.axis_index("block"))
        lse, out, ring, *handover = refs
        block = _Block(work, ring, next(iter(handover), None), v_scale, sinks, lse, out)
        roles = [("gatherer", Gatherer(work, ring).run), ("scorer", block.score)]
        roles += [("helper", functools.partial(block.help, i * _WIDEST)) for i in range(helpers)]
        for index, (role, run) in enumerate(roles):

            @pl.when(lax.axis_index("warpgroup") == index)
            def _(registers: int = _REGISTERS[role], run: Any = run) -> None:
                if helpers:
                    plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
                run()

    ring = Ring.scratch(geometry, stages(geometry), readers=helpers or 1)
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
    total = jax.nn.logsumexp(lse, 1)
    share = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - total[:, None]))
    return (out * share[..., None]).sum(1).astype(dtype), total


class _Handover(NamedTuple):
    """What the scorer gives the helpers for each tile. After the last, `factor` is the normaliser."""

    weights: Ref
    factor: Ref
    offered: Ref
    taken: Ref

    @classmethod
    def scratch(cls, geometry: Geometry) -> "_Handover":
        weights, factor = geometry.buffer(geometry.operands.q_terms, TILE), plgpu.SMEM((TILE,), jnp.float32)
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
    work: Work
    ring: Ring
    handover: _Handover | None
    v_scale: Ref
    sinks: Ref
    lse: Ref
    out: Ref

    def score(self) -> None:
        """The online softmax, in base 2, which is what the hardware exponentiates."""
        work, operands, tiles = self.work, self.work.geometry.operands, self.work.tiles()
        scale, columns = work.tables.logit_scale[work.group] * LOG2_E, slice(0, work.geometry.value_lanes)

        def step(tile: Array, state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            (old_top, total, out), slots = state, work.load_slots(tile, PER_COLUMN)
            self.ring.wait(tile)
            logits = multiply(terms_of(self.ring.q), terms_of(self.ring.at(tile)[0], transposed=True))
            logits = logits * scale + spread(
                jnp.where(slots >= 0, 0.0, jnp.float32(-jnp.inf)), logits.shape, 1
            )
            top = jnp.maximum(old_top, logits.max(axis=1))
            decay, weights = jnp.exp2(old_top - top), jnp.exp2(logits - spread(top, logits.shape, 0))
            total, terms = total * decay + weights.sum(axis=1), operands.split(weights, operands.q_terms)
            if self.handover:
                self.handover.offer(tile, decay, terms)
                return top, total, None
            out = self.add_values(out, decay, terms, tile, columns)
            self.ring.release(tile, tiles)
            return top, total, out

        sinks = work.load_per_head(self.sinks.at[work.place[1:]], PER_ROW, 0.0) * LOG2_E
        top, out = jnp.maximum(sinks, FLOOR), None if self.handover else _zeros(columns)
        top, total, out = lax.fori_loop(jnp.int32(0), tiles, step, (top, jnp.exp2(sinks - top), out))

        factor = jnp.where(total == 0, 0.0, self.v_scale[work.group] / total)
        if self.handover:
            self.handover.offer(tiles, factor, [])
        else:
            self.write(out, factor, columns)
        head, exists = work.heads(PER_ROW)
        work.threads.scatter(
            self.lse.at[work.place], head, top * (1 / LOG2_E) + jnp.log(total), PER_ROW, exists
        )

    def help(self, first: int) -> None:
        """Accumulates the output's channels from `first` on."""
        handover, tiles = self.handover, self.work.tiles()
        assert handover is not None
        # In halves, since no instruction may name more registers than a warpgroup starts with.
        stop, half = min(first + _WIDEST, self.work.geometry.value_lanes), _WIDEST // 2
        halves = [slice(start, min(start + half, stop)) for start in range(first, stop, half)]

        def step(tile: Array, out: list[Array]) -> list[Array]:
            decay, weights = handover.take(), terms_of(handover.weights)
            out = [self.add_values(x, decay, weights, tile, at) for x, at in zip(out, halves, strict=True)]
            plgpu.barrier_arrive(handover.taken)
            self.ring.release(tile, tiles)
            return out

        out = lax.fori_loop(jnp.int32(0), tiles, step, list(map(_zeros, halves)))
        factor = handover.take()
        for values, columns in zip(out, halves, strict=True):
            self.write(values, factor, columns)

    def add_values(self, out: Array, decay: Array, weights: list[Any], tile: Array, columns: slice) -> Array:
        return multiply(weights, terms_of(self.ring.at(tile)[-1], columns), out * spread(decay, out.shape, 0))

    def write(self, out: Array, factor: Array, columns: slice) -> None:
        values = (out * spread(factor, out.shape, 0)).astype(self.out.dtype)
        self.work.threads.store_first_rows(self.out.at[(*self.work.place, slice(None), columns)], values)


def _zeros(columns: slice) -> Array:
    return plgpu.layout_cast(jnp.zeros((TILE, columns.stop - columns.start), jnp.float32), MATRIX)
