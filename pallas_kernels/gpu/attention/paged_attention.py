"""Paged attention for Hopper: decode, chunked prefill and mixed batches.

One block owns 64 or 128 query rows of one key head, and a range of key tiles. Rows are (query, head in the
group) pairs, so a page is read once for all the heads that share it. A producer warpgroup streams pages
into a ring in shared memory with TMA, and one or two consumers run the online softmax with wgmma.

Decode is bound by memory bandwidth: its keys are split over blocks by their live lengths, and a second
kernel merges the parts. Prefill is bound by the tensor cores, and takes no split once it fills the GPU.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.attention import (
    PagedAttentionArgs,
    PagedAttentionSpec,
    group_queries,
    ungroup_queries,
)
from jaxops._core.config import config_for
from jaxops._core.pool import copy_drawback
from jaxops._core.sizes import ceil_div, pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.attention import plan
from jaxops.pallas_kernels.gpu.attention.consumer import Consumer
from jaxops.pallas_kernels.gpu.attention.merge_splits import merge_splits
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, Geometry
from jaxops.pallas_kernels.gpu.attention.producer import Producer, Ring, Work
from jaxops.pallas_kernels.gpu.lib.launch import RefUnion, generation, launch, multiprocessors, store
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, block_index, div, move_support, rem, swizzled


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    k = spec.k
    if generation(target) != 9:
        return Support(f"the kernel needs Hopper's wgmma, which {target.kind} lacks")
    if refusal := move_support(target, k.dtype).refusal or move_support(target, spec.v.dtype).refusal:
        return Support(refusal)
    if spec.v.head_dim > 256:
        return Support(
            f"values of size {spec.v.head_dim} do not fit in a warpgroup's registers; the limit is 256"
        )
    if k.dtype == jnp.float32 and k.head_dim > plan.WIDEST_COPY:  # Mosaic cannot convert them once swizzled.
        return Support(f"float32 keys of size {k.head_dim} are too wide; the limit is {plan.WIDEST_COPY}")
    if plan.choose_tiling(spec.q_dtype, k, spec.v, ROWS, config_for(plan.Config, target)) is None:
        return Support(f"tiles of {k.dtype} keys of size {k.head_dim} do not fit in shared memory")
    return Support(
        drawback=copy_drawback(k, plan.readable(k)) or copy_drawback(spec.v, plan.readable(spec.v))
    )


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Blocks are (item, head). An item is a unit, which is a sequence's tile of rows, or a split of one."""

    geometry: Geometry
    heads: int
    row_tiles: int
    split: bool
    in_place_queries: bool
    """Queries and results stay `[B, T, H, D]`, one head a block, instead of `[B, G, rows, D]`."""

    @property
    def tile_rows(self) -> int:
        return self.geometry.tiling.consumers * self.geometry.tiling.rows

    def rows_of(self, ref: Ref, *outer: Any, head: Array, first: Array) -> Ref:
        rows = pl.ds(first, self.geometry.tiling.rows)
        return ref.at[(*outer, rows, head) if self.in_place_queries else (*outer, head, rows)]


class _Inputs(NamedTuple):
    q: Ref
    """With a leading axis of terms."""
    k: Ref
    v: Ref
    page_table: Ref
    lengths: Ref
    q_lengths: Ref
    layer: Ref
    logit_scale: Ref
    v_scale: Ref
    sinks: Ref
    """`[heads, rows]`."""
    items: Ref


class _Shared(NamedTuple):
    rows: Ref
    """The queries. In decode, a union of them and a buffer through which only the live rows are written."""
    q_landed: Ref
    k: Ring
    v: Ring
    present: Ref
    turn: Ref


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    (batch, queries, heads, _), groups = args.q.shape, args.k.heads
    config = config_for(plan.Config, target)
    tiling = plan.choose_tiling(args.q.dtype, args.k.layout, args.v.layout, queries * heads // groups, config)
    assert tiling is not None
    cores, tile_rows = multiprocessors(target), tiling.consumers * tiling.rows
    fills_the_gpu = batch * heads * queries >= cores * tile_rows
    in_place = queries % 128 == 0 and queries >= config.regrouped_queries and fills_the_gpu
    grid_heads, ratio = (heads, 1) if in_place else (groups, heads // groups)
    row_tiles = ceil_div(queries * ratio, tile_rows)
    units, parts = batch * row_tiles, 0
    if queries * ratio <= ROWS or units * grid_heads < cores:
        most_tiles = ceil_div(args.page_table.shape[1] * tiling.k.rows, tiling.keys)
        parts = plan.spare_items(units, grid_heads, most_tiles, cores, config)
    grid = _Grid(Geometry(tiling, args.masking, ratio), grid_heads, row_tiles, parts > 1, in_place)

    q = pad_to(args.q, {-1: tiling.k.lanes})
    if not in_place:
        q = pad_to(group_queries(q, groups), {2: row_tiles * tile_rows})
    sinks = jnp.tile(args.sinks.reshape(grid_heads, ratio), (1, queries))
    inputs = _Inputs(
        jnp.stack(tiling.operands.split_outside_kernel(q)),
        args.k.converted(tiling.k).data,
        args.v.converted(tiling.v).data,
        *(args.page_table, args.lengths, args.q_lengths, args.layer[None]),
        *(args.logit_scale, args.v_scale),
        sinks=pad_to(sinks, {1: round_up(row_tiles * tile_rows, ROWS)}),
        items=None,
    )

    if grid.split:
        sequence, row_tile = jnp.divmod(jnp.arange(units, dtype=jnp.int32), row_tiles)
        lengths = (args.lengths[sequence], args.q_lengths[sequence])
        splits = plan.split_work(*grid.geometry.tile_range(row_tile * tile_rows, *lengths), parts)
        shape = (len(splits.items), grid_heads, tile_rows, tiling.v.lanes)
        partials = _run(grid, inputs._replace(items=splits.items), shape, jnp.float32, target)
        out, lse = merge_splits(*partials, splits.units, q.dtype, target)
        out, lse = (lax.collapse(x.reshape(batch, -1, *x.shape[1:]).swapaxes(1, 2), 2, 4) for x in (out, lse))
    else:
        out, lse = _run(grid, inputs, (*q.shape[:-1], tiling.v.lanes), q.dtype, target)
    out = out if in_place else ungroup_queries(out, queries, heads)
    return out[..., : args.v.layout.head_dim], ungroup_queries(lse, queries, heads)


def _run(
    grid: _Grid, inputs: _Inputs, shape: tuple[int, ...], dtype: Any, target: Target
) -> tuple[Array, Array]:
    tiling = grid.geometry.tiling
    lse_rows = round_up(grid.tile_rows * (1 if grid.split else grid.row_tiles), ROWS)
    q = swizzled((tiling.consumers, tiling.operands.q_terms, ROWS, tiling.k.lanes), tiling.operands.dtype)
    shared = _Shared(
        rows=RefUnion(q, swizzled((ROWS, tiling.v.lanes), dtype)) if tiling.rows < ROWS else q,
        q_landed=plgpu.Barrier(num_arrivals=tiling.operands.q_terms, num_barriers=tiling.consumers),
        k=Ring.scratch(tiling, tiling.k, tiling.k_swizzle),
        v=Ring.scratch(tiling, tiling.v, tiling.v_swizzle),
        present=plgpu.SMEM((round_up(tiling.operand_stages, 4),), jnp.int32),
        turn=plgpu.Barrier(num_arrivals=tiling.consumers),
    )
    return launch(
        lambda inputs, out, lse, shared: _kernel(grid, inputs, out, lse, shared),
        name="paged_attention",
        target=target,
        blocks=shape[0] * (1 if grid.split else grid.row_tiles) * grid.heads,
        out_type=(
            jax.ShapeDtypeStruct(shape, dtype),
            jax.ShapeDtypeStruct((shape[0], grid.heads, lse_rows), jnp.float32),
        ),
        scratch_types=(shared,),
        num_threads=tiling.consumers + 1,
        thread_name="warpgroup",
        approx_math=tiling.operands.q_terms == 1,
    )(inputs)


def _kernel(grid: _Grid, refs: _Inputs, out_ref: Ref, lse_ref: Ref, shared: _Shared) -> None:
    tiling, warpgroup = grid.geometry.tiling, lax.axis_index("warpgroup")
    # Three warpgroups start with 168 registers each. The producer lends what it does not need.
    lent = 112 if tiling.operands.staged else 128

    def produce() -> None:
        if tiling.consumers == 2:
            plgpu.set_max_registers(168 - lent, action="decrease")
        _, _, kv_head, work = _find_work(grid, refs)
        rings = (shared.k, shared.v, shared.present)
        Producer(grid.geometry, work, refs.layer[0], kv_head, refs.page_table, refs.k, refs.v, *rings).run()

    def consume() -> None:
        if tiling.consumers == 2:
            plgpu.set_max_registers(168 + lent // 2, action="increase")
        _consume(grid, refs, out_ref, lse_ref, shared, warpgroup)

    has_work = refs.items[block_index(grid.heads)[0], 0] >= 0 if grid.split else True
    pl.when(has_work)(lambda: lax.cond(warpgroup == tiling.consumers, produce, consume))


def _find_work(grid: _Grid, refs: _Inputs) -> tuple[Array, Array, Array, Work]:
    """The block's item, head and key head, and its work. Each warpgroup derives them, to save registers."""
    item, head = block_index(grid.heads)
    unit = refs.items[item, 0] if grid.split else item
    sequence, row_tile = div(unit, grid.row_tiles), rem(unit, grid.row_tiles)
    lengths = (refs.lengths[sequence], refs.q_lengths[sequence])
    if grid.split:
        first_row, tiles = row_tile * grid.tile_rows, (refs.items[item, 1], refs.items[item, 2])
    else:  # The last rows of a causal prefill have the most keys, so they start first.
        first_row = (grid.row_tiles - 1 - row_tile) * grid.tile_rows
        tiles = grid.geometry.tile_range(first_row, *lengths)
    return item, head, div(head, grid.heads // refs.k.shape[2]), Work(sequence, first_row, *tiles, *lengths)


def _consume(grid: _Grid, refs: _Inputs, out_ref: Ref, lse_ref: Ref, shared: _Shared, index: Array) -> None:
    tiling = grid.geometry.tiling
    item, head, kv_head, work = _find_work(grid, refs)
    queries, staging = shared.rows if tiling.rows < ROWS else (shared.rows, None)
    q, first = queries.at[index], work.first_row + index * ROWS
    for term in range(tiling.operands.q_terms):
        source = grid.rows_of(refs.q, term, work.sequence, head=head, first=first)
        plgpu.copy_gmem_to_smem(source, q.at[term, : tiling.rows], shared.q_landed.at[index])

    def load_sinks() -> Array:
        sinks = plgpu.load(refs.sinks.at[head, pl.ds(first, ROWS)], layout=PER_ROW, optimized=False)
        # A sink counts once, in the first split.
        return jnp.where(refs.items[item, 3] == 1, sinks, -jnp.inf) if grid.split else sinks

    rings = (shared.k, shared.v, shared.present)
    consumer = Consumer(grid.geometry, work, index, q, *rings, shared.turn, refs.logit_scale[kv_head])
    plgpu.barrier_wait(shared.q_landed.at[index])
    out, lse = consumer.run(load_sinks, lambda: refs.v_scale[kv_head])

    owner, row = (item, index * ROWS) if grid.split else (work.sequence, first)
    store(lse_ref.at[owner, head, pl.ds(row, ROWS)], lse)
    _write(out, grid.rows_of(out_ref, owner, head=head, first=row), staging, q.at[0])


def _write(out: Array, destination: Ref, staging: Ref, spent_queries: Ref) -> None:
    """Writes through TMA if there is a buffer to stage in, and else straight from the registers."""
    out = out.astype(destination.dtype)
    if staging is None and (spent_queries.shape, spent_queries.dtype) == (out.shape, out.dtype):
        staging = spent_queries
    if staging is None:
        store(destination, out)
        return
    staging[...] = out
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging.at[: destination.shape[0]], destination)
    plgpu.wait_smem_to_gmem(0)
