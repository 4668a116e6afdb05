"""Sparse attention's backward pass on a GPU.

One block owns up to 64 heads of one query, and walks its slots 64 at a time. The queries, their cotangents
and one tile of keys fill shared memory, and `dq` fills the registers of one or two warpgroups. Each tile's
rows of `dk` and `dv` go from the registers to L2 as atomic additions, whose rate bounds the kernel; the next
keys land meanwhile. The sums are floats, or the integers of `jaxops._core.fixed_point`, which do not depend
on the order. Their units, and the exact `delta`, come from a first pass, `survey`.

As in FlashAttention-2 (arXiv:2307.08691), the weights are recomputed from the saved log-sum-exp.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core import fixed_point, key_offsets
from jaxops._core.args.attention_grad import Cotangents
from jaxops._core.args.sparse import SparseAttentionArgs, SparseAttentionGradArgs, SparseSpec
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks, scan_chunks
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.lib.launch import launch_in_place, threads_for
from jaxops.pallas_kernels.gpu.lib.tiles import Ref
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.gradient_block import (
    GradWarpgroup,
    Inputs,
    SparseGradScratch,
    factor_terms,
    fits,
    warpgroups,
)
from jaxops.pallas_kernels.gpu.sparse.piece_lists import lists_of_chunk, slot_rows
from jaxops.pallas_kernels.gpu.sparse.piece_work import unit_work
from jaxops.pallas_kernels.gpu.sparse.plan import Lists, Tables, refusal, too_large
from jaxops.pallas_kernels.gpu.sparse.survey import PerHead, survey

_Gradients = tuple[Array, list[Array]]  # That of `q`, and the float32 ones of the keys and of any values.


@dataclasses.dataclass(frozen=True)
class Config:
    queries: int = setting(2048, (256, 1024, 2048, 4096))
    """The queries in one chunk. Each has sums of its own, since rounding error grows with a key's terms."""
    chunk_slots: int = 1 << 25
    """The most slots in one chunk, counted once for each unit."""
    sum_elements: int = 1 << 28
    """A chunk's sums are as large as its keys and values. Above this size, key heads are taken one by one."""
    copied_queries: int = 1 << 14
    """How many queries of such a head are copied out of the others' at a time."""


def _geometry(target: Target, spec: SparseSpec) -> SparseGeometry:
    return SparseGeometry.of(target, spec, allow_float16=False)  # A gradient can be too small for float16.


def support(spec: SparseSpec, target: Target) -> Support:
    return Support(
        refusal(target, spec) or (None if fits(_geometry(target, spec)) else too_large(target, spec))
    )


def sparse_attention_grad(args: SparseAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    forward = args.forward
    stored = [x for x in (forward.k, forward.v) if x is not None]
    totals = [jnp.zeros(x.shape, jnp.float32) for x in stored]
    is_large = sum(x.size // len(x) for x in stored) > config_for(Config, target).sum_elements
    if is_large and forward.spec.groups > 1:
        dq, (dk, *dv) = _by_key_head(args, totals, target)
    else:
        dq, (dk, *dv) = _add_gradients(args, totals, jnp.int32(0), target)
    return dq, dk, dv[0] if dv else None


def _by_key_head(args: SparseAttentionGradArgs, totals: list[Array], target: Target) -> _Gradients:
    forward = args.forward
    spec = forward.spec
    batch, num_queries = forward.q.shape[:2]
    most = max(config_for(Config, target).copied_queries // batch, 1)
    _, queries = chunk_shape((1, num_queries), most)

    def add_head(group: Array, gradients: _Gradients) -> _Gradients:
        def own(x: Array, axis: int = 2) -> Array:
            size = x.shape[axis] // spec.groups
            return lax.dynamic_slice_in_dim(x, group * size, size, axis)

        k, v = jax.tree.map(own, (forward.k, forward.v))

        def add_queries(gradients: _Gradients, chunk: Chunk) -> tuple[_Gradients, None]:
            dq, totals = gradients
            q, indices, key_range, cotangents = jax.tree.map(
                chunk.queries_of, (forward.q, forward.indices, forward.key_range, args.cotangents)
            )
            indices = own(indices)[:, :, 0] if spec.per_group else indices
            indices = jnp.where(chunk.fresh[..., None], indices, -1)  # A query that comes twice adds once.
            part = forward.replace(
                q=own(q), k=k, v=v, indices=indices, key_range=key_range, sinks=own(forward.sinks, 0)
            )
            found, totals = _add_gradients(
                args.replace(forward=part, cotangents=jax.tree.map(own, cotangents)), totals, group, target
            )
            found = jnp.where(chunk.fresh[..., None, None], found, own(chunk.queries_of(dq)))
            return (lax.dynamic_update_slice(dq, found, (*chunk.corner, group * spec.ratio, 0)), totals), None

        return scan_chunks(add_queries, gradients, forward.q.shape, (batch, queries))[0]

    return lax.fori_loop(jnp.int32(0), jnp.int32(spec.groups), add_head, (jnp.zeros_like(forward.q), totals))


def _add_gradients(
    args: SparseAttentionGradArgs, totals: list[Array], first_group: Array, target: Target
) -> _Gradients:
    """Returns `dq`, and `totals` with `dk` and `dv` added to their key heads from `first_group` on."""
    num_queries = args.forward.q.shape[1]
    geometry = _geometry(target, args.forward.spec).shared_among(num_queries)
    if geometry.sharers > 1:
        args = _for_sharing(args, geometry.sharers)
    dq, totals = _in_chunks(geometry, args, totals, first_group, target)
    return dq[:, :num_queries], totals


def _for_sharing(args: SparseAttentionGradArgs, sharers: int) -> SparseAttentionGradArgs:
    """Pads the queries to whole units, and moves what is not finite in a head's vectors into its `lse`.

    A tile's rows of `dk` and `dv` are sums over all sharers, in which a weight of 0 would not remove a NaN.
    From the `lse`, it spoils only the keys that its own query chose.
    """
    forward, cotangents = args.forward, args.cotangents
    is_finite = jnp.isfinite(forward.q).all(3) & jnp.isfinite(cotangents.dout).all(3)
    q, dout, out = (
        jnp.where(is_finite[..., None], x, 0) for x in (forward.q, cotangents.dout, cotangents.out)
    )
    cotangents = cotangents.replace(dout=dout, out=out, lse=jnp.where(is_finite, cotangents.lse, jnp.nan))
    size = {1: round_up(q.shape[1], sharers)}
    q, key_range, cotangents = jax.tree.map(lambda x: pad_to(x, size), (q, forward.key_range, cotangents))
    forward = forward.replace(q=q, indices=pad_to(forward.indices, size, -1), key_range=key_range)
    return args.replace(forward=forward, cotangents=cotangents)


def _in_chunks(
    geometry: SparseGeometry,
    args: SparseAttentionGradArgs,
    totals: list[Array],
    first_group: Array,
    target: Target,
) -> _Gradients:
    forward = args.forward
    spec = forward.spec
    stored = [x for x in (forward.k, forward.v) if x is not None]
    tables = Tables.of(geometry, forward)
    dout = geometry.table(geometry.by_unit(args.cotangents.dout), geometry.operands.q_terms)
    config = config_for(Config, target)
    max_queries = min(config.queries, config.chunk_slots // (geometry.units * max(spec.slots, TILE)))
    shape = chunk_shape(forward.q.shape, max(max_queries, 1), geometry.sharers)
    num_rows = shape[0] * spec.rows // len(forward.k)
    terms = shape[1] * spec.slots * geometry.head_tiles
    limbs = 1 if not args.deterministic or all(x.dtype == jnp.bfloat16 for x in stored) else 2
    # What needs no chunk is found before the loop, which would launch it again for each.
    per_head = _per_head(args) if args.deterministic or spec.q_dtype != jnp.float32 else None
    typical = _typical_keys(forward, config) if factor_terms(geometry) == 1 else None

    def step(totals: list[Array], chunk: Chunk) -> tuple[list[Array], Array]:
        lists = lists_of_chunk(geometry, forward, chunk)
        cotangents = args.cotangents.part(chunk)
        units = []
        if per_head is not None:
            own = chunk.queries_of(per_head)
            excess, bounds = survey(geometry, tables, lists, dout, own, target)
            cotangents = _corrected(cotangents, geometry.by_head(excess, shape), own, forward.sinks)
        if args.deterministic:
            units = _units(geometry, lists, bounds, num_rows, terms)
        skip = chunk.fresh.ravel()[:: geometry.sharers].astype(jnp.int32) - 1
        per_unit = [1 / unit for unit in units] or None
        inputs = Inputs(
            dout, geometry.by_unit(cotangents.lse), geometry.by_unit(cotangents.delta), skip, per_unit
        )
        dtype = jnp.int32 if args.deterministic else jnp.float32
        zeros = [jnp.zeros((limbs, num_rows + TILE, lanes), dtype) for lanes in geometry.stored_lanes]
        dq, dlogits_total, sums = _run(geometry, tables, lists, inputs, zeros, terms, target)
        sums = [x[:, :num_rows] for x in sums]
        if args.deterministic:
            integers = (list(threads_for(target).separate_pairs(x)) for x in sums)
            sums = [fixed_point.decode(x, unit, terms)[None] for x, unit in zip(integers, units, strict=True)]
        corner = (chunk.corner[0], 0, first_group, 0)
        parts = (
            x[0][:, : like.shape[3]].reshape(-1, *like.shape[1:])
            for like, x in zip(stored, sums, strict=True)
        )
        totals = [
            lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, part.shape) + part, corner)
            for total, part in zip(totals, parts, strict=True)
        ]
        dq = geometry.by_head(dq, shape)[..., : spec.dim]
        if typical is not None:
            missed = cotangents.logits_total(forward.sinks) * forward.scale
            missed -= geometry.by_head(dlogits_total, shape)
            dq = key_offsets.restore_in_queries(dq, missed, chunk.queries_of(typical))
        return totals, dq

    totals, dq = scan_chunks(step, totals, forward.q.shape, shape)
    return dq, totals


def _per_head(args: SparseAttentionGradArgs) -> Array:
    """Returns the fields of `PerHead`, stacked as `[B, T, fields, H]`."""
    forward, cotangents = args.forward, args.cotangents
    abs_q, abs_dout, abs_out = (
        jnp.abs(x).astype(jnp.float32) for x in (forward.q, cotangents.dout, cotangents.out)
    )
    # Several times what rounding `out` can do to `delta`. The bounds allow for a correction of this size.
    slack = (abs_dout * abs_out).sum(3) * 2.0**-6
    largest = (abs_q.max(3) * abs(forward.scale), abs_dout.max(3))
    return jnp.stack([cotangents.lse, cotangents.delta, slack, *largest], 2)


def _corrected(cotangents: Cotangents, excess: Array, per_head: Array, sinks: Array) -> Cotangents:
    slack = PerHead(*jnp.unstack(per_head, axis=2)).slack[...]
    delta = cotangents.delta + cotangents.shortfall(excess, sinks)
    return cotangents.replace(delta=jnp.clip(delta, cotangents.delta - slack, cotangents.delta + slack))


def _units(geometry: SparseGeometry, lists: Lists, bounds: Array, num_rows: int, terms: int) -> list[Array]:
    """Returns each row's fixed-point unit in the sums of `dk`, and of `dv` if it has its own."""
    groups = geometry.spec.groups
    slots = lax.collapse(slot_rows(geometry, lists), 1, -1)
    row = jnp.where(slots >= 0, slots + jnp.arange(groups, dtype=jnp.int32)[None, :, None], num_rows)
    magnitudes = bounds.reshape(len(bounds), groups, -1, *bounds.shape[2:]).sum(2)
    return [fixed_point.units(row, x, num_rows, terms) for x in jnp.unstack(magnitudes, axis=2)]


def _typical_keys(forward: SparseAttentionArgs, config: Config) -> Array:
    """Returns one for each query, `[B, T, G, D]`."""

    def of_chunk(chunk: Chunk) -> Array:
        typical = key_offsets.typical_of_lists(chunk.sequences_of(forward.k), forward.lists(chunk))
        return typical.astype(forward.k.dtype)

    most = max(config.chunk_slots // 2 // math.prod(forward.indices.shape[2:]), 1)
    return map_chunks(of_chunk, forward.q.shape, chunk_shape(forward.q.shape, most))


def _run(
    geometry: SparseGeometry,
    tables: Tables,
    lists: Lists,
    inputs: Inputs,
    sums: list[Array],
    terms: int,
    target: Target,
) -> tuple[Array, Array, list[Array]]:
    """Returns `dq`, the sum of each head's logits' gradients as they were multiplied, and the new `sums`."""
    items = len(lists.rows) * geometry.units
    threads = threads_for(target)

    def kernel(
        tables: Tables,
        lists: Lists,
        inputs: Inputs,
        sums: list[Ref],
        dq: Ref,
        total: Ref,
        shared: SparseGradScratch,
    ) -> None:
        for index in range(warpgroups(geometry)):

            @pl.when(lax.axis_index("warpgroup") == index)
            def _(index: int = index) -> None:
                def of(item: Array) -> GradWarpgroup:
                    work = unit_work(geometry, tables, lists, item)
                    return GradWarpgroup(work, index, shared, inputs, terms, dq, total, sums)

                threads.for_own_items(items, lambda item: of(item).run(), between=of(jnp.int32(0)).meet)

    sums, (dq, total) = launch_in_place(
        kernel,
        name="sparse_attention_grad",
        target=target,
        blocks=threads.blocks_for(items),
        out_type=[
            jax.ShapeDtypeStruct((*inputs.lse.shape, geometry.lanes), geometry.spec.q_dtype),
            jax.ShapeDtypeStruct(inputs.lse.shape, jnp.float32),
        ],
        scratch_types=(SparseGradScratch.scratch(geometry),),
        num_threads=warpgroups(geometry),
        thread_name="warpgroup",
        approx_math=geometry.operands.q_terms == 1,
        auto_barriers=False,
    )(tables, lists, inputs, sums)
    return dq, total, sums
