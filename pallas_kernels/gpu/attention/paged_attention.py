"""Paged attention on a GPU: decode, chunked prefill and mixed batches.

One block owns 64 or 128 query rows of one key head, and a range of key tiles. Rows are (query, head in the
group) pairs, so a page is read once for all the heads that share it. `hopper` and `portable` are the kernels.

Decode is bound by memory bandwidth: its keys are split over blocks by their live lengths, and a second kernel
merges the parts. Prefill is bound by the tensor cores, and takes no split once it fills the GPU.

The page table follows PagedAttention (arXiv:2309.06180).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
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
from jaxops.pallas_kernels.gpu.attention import hopper, plan, portable
from jaxops.pallas_kernels.gpu.attention.block import Grid, Inputs
from jaxops.pallas_kernels.gpu.attention.merge_splits import merge_splits
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionGeometry
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.tiles import move_support


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    if refusal := move_support(target, spec.k.dtype).refusal or move_support(target, spec.v.dtype).refusal:
        return Support(refusal)
    if spec.v.head_dim > 256:
        return Support(
            f"values of size {spec.v.head_dim} do not fit in a warpgroup's registers; the limit is 256"
        )
    # Mosaic cannot convert them once TMA has swizzled them.
    if spec.k.dtype == jnp.float32 and spec.k.head_dim > plan.WIDEST_COPY and not card_for(target).portable:
        return Support(
            f"float32 keys of size {spec.k.head_dim} are too wide; the limit is {plan.WIDEST_COPY}"
        )
    if plan.choose_tiling(spec.q_dtype, spec.k, spec.v, ROWS, target) is None:
        return Support(card_for(target).no_room(f"tiles of {spec.k.dtype} keys of size {spec.k.head_dim}"))
    if card_for(target).portable and spec.pool_heads * plan.readable(spec.k).rows >= 1 << 31:
        return Support("the pool has too many tokens, counting each head and layer, for 32-bit row numbers")
    return Support(
        drawback=copy_drawback(spec.k, plan.readable(spec.k)) or copy_drawback(spec.v, plan.readable(spec.v))
    )


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    batch, num_queries, num_heads, _ = args.q.shape
    num_groups = args.k.heads
    config = config_for(plan.Config, target)
    tiling = plan.choose_tiling(
        args.q.dtype, args.k.layout, args.v.layout, num_queries * num_heads // num_groups, target
    )
    assert tiling is not None
    card = card_for(target)
    blocks_at_once = card.multiprocessors * (card.resident_blocks(tiling.smem_bytes) if tiling.ring else 1)
    tile_rows = tiling.consumers * tiling.consumer_rows
    fills_the_gpu = batch * num_heads * num_queries >= blocks_at_once * tile_rows
    in_place = num_queries % 128 == 0 and num_queries >= config.regrouped_queries and fills_the_gpu
    grid_heads, ratio = (num_heads, 1) if in_place else (num_groups, num_heads // num_groups)
    row_tiles = pl.cdiv(num_queries * ratio, tile_rows)
    units = batch * row_tiles
    parts = 0
    if num_queries * ratio <= ROWS or units * grid_heads < blocks_at_once:
        max_kv_tiles = pl.cdiv(args.page_table.shape[1] * tiling.k.rows, tiling.block_kv)
        parts = plan.spare_items(units, grid_heads, max_kv_tiles, blocks_at_once, config)
    grid = Grid(AttentionGeometry(tiling, args.masking, ratio), grid_heads, row_tiles, parts > 1, in_place)

    q = pad_to(args.q, {-1: tiling.k.lanes})
    if not in_place:
        q = pad_to(group_queries(q, num_groups), {2: row_tiles * tile_rows})
    sinks = jnp.tile(args.sinks.reshape(grid_heads, ratio), (1, num_queries))
    inputs = Inputs(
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
    grid: Grid, inputs: Inputs, shape: tuple[int, ...], dtype: DTypeLike, target: Target
) -> tuple[Array, Array]:
    tiling = grid.geometry.tiling
    lse = jax.ShapeDtypeStruct((shape[0], grid.heads, grid.lse_rows), jnp.float32)
    return (portable.run if tiling.ring else hopper.run)(
        grid,
        inputs,
        (jax.ShapeDtypeStruct(shape, dtype), lse),
        target=target,
        blocks=shape[0] * grid.tiles_per_result * grid.heads,
        approx_math=tiling.operands.q_terms == 1,
    )
