"""Paged attention for Hopper: decode, chunked prefill and mixed batches.

One block owns 64 or 128 query rows of one key head, and a range of key tiles. Rows are (query, head in the
group) pairs, so a page is read once for all the heads that share it. A producer warpgroup streams pages into
a ring in shared memory with TMA, and one or two consumers run the online softmax with wgmma.

Decode is bound by memory bandwidth: its keys are split over blocks by their live lengths, and a second kernel
merges the parts. Prefill is bound by the tensor cores, and takes no split once it fills the GPU.

The warp specialisation follows FlashAttention-3 (arXiv:2407.08608), and the page table follows PagedAttention
(arXiv:2309.06180).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.args.attention import (
    PagedAttentionArgs,
    PagedAttentionSpec,
    group_queries,
    ungroup_queries,
)
from jaxops._core.config import config_for
from jaxops._core.pool import copy_drawback
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.attention import plan
from jaxops.pallas_kernels.gpu.attention.consumer import Consumer
from jaxops.pallas_kernels.gpu.attention.merge_splits import merge_splits
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionGeometry
from jaxops.pallas_kernels.gpu.attention.producer import BlockWork, PageRing, Producer
from jaxops.pallas_kernels.gpu.lib.launch import RefUnion, generation, launch, multiprocessors, store
from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref, block_index, div, move_support, rem, swizzled


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    if generation(target) != 9:
        return Support(f"the kernel needs Hopper's wgmma, which {target.kind} lacks")
    if refusal := move_support(target, spec.k.dtype).refusal or move_support(target, spec.v.dtype).refusal:
        return Support(refusal)
    if spec.v.head_dim > 256:
        return Support(
            f"values of size {spec.v.head_dim} do not fit in a warpgroup's registers; the limit is 256"
        )
    if (
        spec.k.dtype == jnp.float32 and spec.k.head_dim > plan.WIDEST_COPY
    ):  # Mosaic cannot convert them once swizzled.
        return Support(
            f"float32 keys of size {spec.k.head_dim} are too wide; the limit is {plan.WIDEST_COPY}"
        )
    if plan.choose_tiling(spec.q_dtype, spec.k, spec.v, ROWS, config_for(plan.Config, target)) is None:
        return Support(f"tiles of {spec.k.dtype} keys of size {spec.k.head_dim} do not fit in shared memory")
    return Support(
        drawback=copy_drawback(spec.k, plan.readable(spec.k)) or copy_drawback(spec.v, plan.readable(spec.v))
    )


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Blocks are (item, head). An item is a unit, which is a sequence's tile of rows, or a split of one."""

    geometry: AttentionGeometry
    heads: int
    row_tiles: int
    split: bool
    in_place_queries: bool
    """Whether queries and results stay `[B, T, H, D]`, with one head a block, and not `[B, G, rows, D]`."""

    @property
    def tile_rows(self) -> int:
        return self.geometry.tiling.consumers * self.geometry.tiling.consumer_rows

    def rows_of(self, ref: Ref, *outer: Array | int, head: Array, first: Array) -> Ref:
        rows = pl.ds(first, self.geometry.tiling.consumer_rows)
        return ref.at[(*outer, rows, head) if self.in_place_queries else (*outer, head, rows)]


class _Inputs(NamedTuple):
    q: Ref
    """The queries, with a leading axis for their 16-bit terms."""
    k: Ref
    v: Ref
    page_table: Ref
    lengths: Ref
    q_lengths: Ref
    layer: Ref
    logit_scale: Ref
    v_scale: Ref
    sinks: Ref
    """Each row's sink, `[heads, rows]`."""
    items: Ref
    """`Splits.items` if the keys are split, and None otherwise."""


class _Scratch(NamedTuple):
    rows: Ref
    """The queries. In decode, a union of them and a buffer through which only the live rows are written."""
    q_landed: Ref
    k: PageRing
    v: PageRing
    present: Ref
    turn: Ref


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    batch, num_queries, num_heads, _ = args.q.shape
    num_groups = args.k.heads
    config = config_for(plan.Config, target)
    tiling = plan.choose_tiling(
        args.q.dtype, args.k.layout, args.v.layout, num_queries * num_heads // num_groups, config
    )
    assert tiling is not None
    num_sms = multiprocessors(target)
    tile_rows = tiling.consumers * tiling.consumer_rows
    fills_the_gpu = batch * num_heads * num_queries >= num_sms * tile_rows
    in_place = num_queries % 128 == 0 and num_queries >= config.regrouped_queries and fills_the_gpu
    grid_heads, ratio = (num_heads, 1) if in_place else (num_groups, num_heads // num_groups)
    row_tiles = pl.cdiv(num_queries * ratio, tile_rows)
    units = batch * row_tiles
    parts = 0
    if num_queries * ratio <= ROWS or units * grid_heads < num_sms:
        max_kv_tiles = pl.cdiv(args.page_table.shape[1] * tiling.k.rows, tiling.block_kv)
        parts = plan.spare_items(units, grid_heads, max_kv_tiles, num_sms, config)
    grid = _Grid(AttentionGeometry(tiling, args.masking, ratio), grid_heads, row_tiles, parts > 1, in_place)

    q = pad_to(args.q, {-1: tiling.k.lanes})
    if not in_place:
        q = pad_to(group_queries(q, num_groups), {2: row_tiles * tile_rows})
    sinks = jnp.tile(args.sinks.reshape(grid_heads, ratio), (1, num_queries))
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
    out = out if in_place else ungroup_queries(out, num_queries, num_heads)
    return out[..., : args.v.layout.head_dim], ungroup_queries(lse, num_queries, num_heads)


def _run(
    grid: _Grid, inputs: _Inputs, shape: tuple[int, ...], dtype: DTypeLike, target: Target
) -> tuple[Array, Array]:
    tiling = grid.geometry.tiling
    lse_rows = round_up(grid.tile_rows * (1 if grid.split else grid.row_tiles), ROWS)
    q = swizzled((tiling.consumers, tiling.operands.q_terms, ROWS, tiling.k.lanes), tiling.operands.dtype)
    shared = _Scratch(
        rows=RefUnion(q, swizzled((ROWS, tiling.v.lanes), dtype)) if tiling.consumer_rows < ROWS else q,
        q_landed=plgpu.Barrier(num_arrivals=tiling.operands.q_terms, num_barriers=tiling.consumers),
        k=PageRing.scratch(tiling, tiling.k, tiling.k_swizzle),
        v=PageRing.scratch(tiling, tiling.v, tiling.v_swizzle),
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


def _kernel(grid: _Grid, refs: _Inputs, out_ref: Ref, lse_ref: Ref, shared: _Scratch) -> None:
    tiling = grid.geometry.tiling
    warpgroup = lax.axis_index("warpgroup")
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


def _find_work(grid: _Grid, refs: _Inputs) -> tuple[Array, Array, Array, BlockWork]:
    """Returns the block's item, head, key head and work. Each warpgroup derives them, to save registers."""
    item, head = block_index(grid.heads)
    unit = refs.items[item, 0] if grid.split else item
    sequence = div(unit, grid.row_tiles)
    row_tile = rem(unit, grid.row_tiles)
    lengths = (refs.lengths[sequence], refs.q_lengths[sequence])
    if grid.split:
        first_row = row_tile * grid.tile_rows
        tiles = (refs.items[item, 1], refs.items[item, 2])
    else:  # The last rows of a causal prefill have the most keys, so they start first.
        first_row = (grid.row_tiles - 1 - row_tile) * grid.tile_rows
        tiles = grid.geometry.tile_range(first_row, *lengths)
    return (
        item,
        head,
        div(head, grid.heads // refs.k.shape[2]),
        BlockWork(sequence, first_row, *tiles, *lengths),
    )


def _consume(grid: _Grid, refs: _Inputs, out_ref: Ref, lse_ref: Ref, shared: _Scratch, index: Array) -> None:
    tiling = grid.geometry.tiling
    item, head, kv_head, work = _find_work(grid, refs)
    queries, staging = shared.rows if tiling.consumer_rows < ROWS else (shared.rows, None)
    q = queries.at[index]
    first = work.first_row + index * ROWS
    for term in range(tiling.operands.q_terms):
        source = grid.rows_of(refs.q, term, work.sequence, head=head, first=first)
        plgpu.copy_gmem_to_smem(source, q.at[term, : tiling.consumer_rows], shared.q_landed.at[index])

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
