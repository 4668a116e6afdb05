"""Sparse attention's backward pass for Hopper.

One block owns up to 64 heads of one query, and walks its slots 64 at a time. The queries, their cotangents
and one tile of keys fill shared memory, and `dq` fills the registers of one or two warpgroups. Each tile's
rows of `dk` and `dv` go from the registers to L2 as atomic additions, whose rate bounds the kernel; the next
keys land meanwhile. The sums are floats, or `_fixed_point` integers, which do not depend on the order. Their
units come from a first pass, which finds how much weight each slot has.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops import _fixed_point
from jaxops._chunks import Chunk, chunk_shape, scan_chunks
from jaxops._config import config_for, setting
from jaxops._sparse_problem import Cotangents, Heads, Sparse
from jaxops._target import Support, Target
from jaxops.pallas_kernels.gpu._compat import launch_in_place, threads_for
from jaxops.pallas_kernels.gpu._sparse_gradient_block import Inputs, Shared, Warpgroup, fits, warpgroups
from jaxops.pallas_kernels.gpu._sparse_plan import TILE, Geometry, Lists, Tables, Work, refusal, too_large
from jaxops.pallas_kernels.gpu._tiles import Ref
from jaxops.pallas_kernels.gpu.indexer_kl_loss import unit_mass


@dataclasses.dataclass(frozen=True)
class Config:
    chunk_queries: int = setting("queries", 1024)
    """A key's rounding error grows with its number of terms, so each chunk has sums of its own."""
    chunk_slots: int = 1 << 25
    """Counted once for each unit."""


def _geometry(heads: Heads) -> Geometry:
    return Geometry.of(heads, allow_float16=False)  # A gradient can be too small for float16.


def support(target: Target, heads: Heads) -> Support:
    return Support(refusal(target, heads) or (None if fits(_geometry(heads)) else too_large(heads)))


def sparse_attention_grad(
    problem: Sparse, cotangents: Cotangents, deterministic: bool, *, target: Target
) -> tuple[Array, Array, Array | None]:
    heads, stored = (
        problem.heads(cotangents.dout.shape[3]),
        [x for x in (problem.k, problem.v) if x is not None],
    )
    geometry = _geometry(heads)
    tables = Tables.of(geometry, problem)
    dout = geometry.table(geometry.by_unit(cotangents.dout), geometry.operands.q_terms)
    config = config_for(Config, target)
    most = min(config.chunk_queries, config.chunk_slots // (geometry.units * max(heads.slots, TILE)))
    shape = chunk_shape(problem.q.shape, max(most, 1))
    rows, terms = shape[0] * heads.rows // len(problem.k), shape[1] * heads.slots * geometry.head_tiles
    limbs = 1 if not deterministic or all(x.dtype == jnp.bfloat16 for x in stored) else 2
    bounds = _bounds(problem, cotangents)

    def step(totals: list[Array], chunk: Chunk) -> tuple[list[Array], Array]:
        lists, skip = Lists.of_chunk(problem, chunk), chunk.fresh.ravel().astype(jnp.int32) - 1
        lse, delta = (geometry.by_unit(chunk.queries_of(x)) for x in (cotangents.lse, cotangents.delta))
        inputs, dtype = Inputs(dout, lse, delta, skip, None), jnp.int32 if deterministic else jnp.float32
        if deterministic:
            units = _units(geometry, tables, lists, lse, bounds.part(chunk), rows, terms, target)
            inputs = inputs._replace(per_unit=[1 / unit for unit in units])
        zeros = [jnp.zeros((limbs, rows + TILE, lanes), dtype) for lanes in geometry.stored_lanes]
        dq, sums = _run(geometry, tables, lists, inputs, zeros, terms, target)
        sums = [x[:, :rows] for x in sums]
        if deterministic:
            integers = (list(threads_for(target).separate_pairs(x)) for x in sums)
            sums = [
                _fixed_point.decode(x, unit, terms)[None] for x, unit in zip(integers, units, strict=True)
            ]
        totals = [
            chunk.add_to_sequences(total, x[0][:, : total.shape[3]].reshape(-1, *total.shape[1:]))
            for total, x in zip(totals, sums, strict=True)
        ]
        return totals, geometry.by_head(dq, shape)[..., : heads.dim]

    (dk, *dv), dq = scan_chunks(
        step, [jnp.zeros(x.shape, jnp.float32) for x in stored], problem.q.shape, shape
    )
    return dq, dk, dv[0] if dv else None


@dataclasses.dataclass(frozen=True)
class _Bounds:
    """What limits a head's term in a row of `dk` or `dv`, beside its weight: `[B, T, H]` but for the last."""

    largest_q: Array
    """Times the scale."""
    largest_dout: Array
    dout_norm: Array
    delta: Array
    value_norm: Array
    """`[B, S, G]`."""

    def part(self, chunk: Chunk) -> "_Bounds":
        per_head = (self.largest_q, self.largest_dout, self.dout_norm, self.delta)
        q, dout, norm, delta = map(chunk.queries_of, per_head)
        return _Bounds(q, dout, norm, delta, chunk.sequences_of(self.value_norm))


def _bounds(problem: Sparse, cotangents: Cotangents) -> _Bounds:
    def largest(x: Array) -> Array:
        return jnp.abs(x).max(-1).astype(jnp.float32)

    def norm(x: Array) -> Array:
        # The squares of a tiny vector would vanish, but its largest element does not.
        squares = jnp.square(x.astype(jnp.float32)).sum(-1)
        return jnp.where(squares < 2.0**-100, largest(x) * x.shape[-1] ** 0.5, jnp.sqrt(squares))

    dout = cotangents.dout
    v = problem.k[..., : dout.shape[3]] if problem.v is None else problem.v
    return _Bounds(
        largest(problem.q) * abs(problem.scale), largest(dout), norm(dout), abs(cotangents.delta), norm(v)
    )


def _units(
    geometry: Geometry,
    tables: Tables,
    lists: Lists,
    lse: Array,
    bounds: _Bounds,
    rows: int,
    terms: int,
    target: Target,
) -> list[Array]:
    """Each row's unit in the sums of `dk`, and of `dv` if it has its own."""
    groups, slots = geometry.heads.groups, lists.rows
    row = jnp.where(slots >= 0, slots + jnp.arange(groups, dtype=jnp.int32)[None, :, None], rows)
    value_norm = bounds.value_norm.ravel().at[row].get(mode="fill", fill_value=0).max(2)
    value_norm = jnp.repeat(value_norm, geometry.heads.ratio, 1).reshape(bounds.delta.shape)
    per_head = [bounds.largest_q * (bounds.dout_norm * value_norm + bounds.delta), bounds.largest_dout]
    per_head = [
        geometry.by_unit(x) for x in (per_head if len(tables.stored) == 2 else [per_head[0] + per_head[1]])
    ]

    # One pass serves both: a head counts with the larger of its two shares of its unit's largest bound.
    largest = [x.max(2, keepdims=True) for x in per_head]
    shares = [jnp.where(x == 0, 0, x / top) for x, top in zip(per_head, largest, strict=True)]
    share = jnp.maximum(shares[0], shares[-1])
    keys_only = dataclasses.replace(geometry, heads=geometry.heads._replace(v_dtype=None, value_dim=0))
    mass = unit_mass(
        keys_only, tables._replace(stored=tables.stored[:1]), lists, lse - jnp.log(share), target
    )
    magnitudes = [(mass * top).reshape(len(mass), groups, -1, mass.shape[2]).sum(2) for top in largest]
    return [_fixed_point.units(row, x, rows, terms) for x in magnitudes]


def _run(
    geometry: Geometry,
    tables: Tables,
    lists: Lists,
    inputs: Inputs,
    sums: list[Array],
    terms: int,
    target: Target,
) -> tuple[Array, list[Array]]:
    items, threads = len(lists.rows) * geometry.units, threads_for(target)

    def kernel(
        tables: Tables, lists: Lists, inputs: Inputs, sums: list[Ref], dq: Ref, shared: Shared
    ) -> None:
        for index in range(warpgroups(geometry)):

            @pl.when(lax.axis_index("warpgroup") == index)
            def _(index: int = index) -> None:
                def of(item: Array) -> Warpgroup:
                    work = Work(geometry, threads, tables, lists, item)
                    return Warpgroup(work, index, shared, inputs, terms, dq, sums)

                threads.for_own_items(items, lambda item: of(item).run(), between=of(jnp.int32(0)).meet)

    sums, (dq,) = launch_in_place(
        kernel,
        name="sparse_attention_grad",
        target=target,
        blocks=threads.blocks_for(items),
        out_type=[jax.ShapeDtypeStruct((*inputs.lse.shape, geometry.lanes), geometry.heads.q_dtype)],
        scratch_types=(Shared.scratch(geometry),),
        num_threads=warpgroups(geometry),
        thread_name="warpgroup",
        approx_math=geometry.operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, inputs, sums)
    return dq, sums
