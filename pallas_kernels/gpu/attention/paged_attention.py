"""Paged attention on a GPU: decode, chunked prefill and mixed batches.

One block owns 64 or 128 query rows of one key head, and a range of key tiles. Rows are (query, head in the
group) pairs, so a page is read once for all the heads that share it. `hopper`, `portable` and `latent`
are the kernels.

Decode is bound by memory bandwidth: its keys are split over blocks by their live lengths, and a second kernel
merges the parts. Prefill is bound by the tensor cores, and takes no split once it fills the GPU.

The page table follows PagedAttention (arXiv:2309.06180).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.args.attention import PagedAttentionArgs, PagedAttentionSpec
from jaxops._core.config import config_for
from jaxops._core.pool import PageLayout, copy_drawback
from jaxops._core.sizes import pad_to
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.attention import hopper, plan, portable, ranges, tree
from jaxops.pallas_kernels.gpu.attention.block import Inputs, Results
from jaxops.pallas_kernels.gpu.attention.latent import LatentKernel
from jaxops.pallas_kernels.gpu.attention.merge_splits import merge_splits
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionGeometry, AttentionTiling, Grid
from jaxops.pallas_kernels.gpu.attention.splits import choose_parts
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import move_support
from jaxops.pallas_kernels.gpu.sparse.walk import WIDEST


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    for layout in spec.layouts:
        if refusal := move_support(target, layout.dtype).refusal:
            return Support(refusal)
    card = card_for(target)
    widest = 2 * WIDEST if spec.v is None else WIDEST
    if spec.value_dim > widest:
        return Support(f"values of size {spec.value_dim} do not fit in registers; the limit is {widest}")
    gathers_rows = card.portable or spec.v is None
    # Mosaic cannot convert them once TMA has swizzled them.
    if spec.k.dtype == jnp.float32 and spec.k.head_dim > plan.WIDEST_COPY and not gathers_rows:
        return Support(
            f"float32 keys of size {spec.k.head_dim} are too wide; the limit is {plan.WIDEST_COPY}"
        )
    if _choose_kernel(spec.q_dtype, spec.k, spec.v or spec.value_dim, ROWS, spec.has_tree, target) is None:
        return Support(card.no_room(f"tiles of {spec.k.dtype} keys of size {spec.k.head_dim}"))
    if gathers_rows and spec.pool_heads * plan.readable(spec.k).rows >= 1 << 31:
        return Support("the pool has too many tokens, counting each head and layer, for 32-bit row numbers")
    drawbacks = (copy_drawback(layout, plan.readable(layout)) for layout in spec.layouts)
    return Support(drawback=next(filter(None, drawbacks), None))


class _Kernel(NamedTuple):
    run: Callable[..., Results]
    tiling: AttentionTiling
    resident_blocks: int


def _choose_kernel(
    q_dtype: np.dtype[Any], k: PageLayout, v: PageLayout | int, num_rows: int, has_tree: bool, target: Target
) -> _Kernel | None:
    """An int for `v` is the size of latent values. `num_rows` read each key head."""
    if isinstance(v, int):
        latent = LatentKernel.choose(q_dtype, k, v, num_rows, target)
        return None if latent is None else _Kernel(latent.run, latent.tiling, latent.resident_blocks)
    tiling = plan.choose_tiling(q_dtype, k, v, num_rows, has_tree, target)
    if tiling is None:
        return None
    if tiling.ring:
        return _Kernel(portable.run, tiling, card_for(target).resident_blocks(tiling.smem_bytes))
    return _Kernel(hopper.run, tiling, 1)


def paged_attention(
    args: PagedAttentionArgs, target: Target, key_range: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """`key_range` is for `range_attention`. It gives the keys `[start, end)` of each of `[B, T]` queries."""
    shape = args.q.shape[:3]
    values = args.value_dim if args.v is None else args.v.layout
    num_rows = shape[1] * shape[2] // args.k.heads
    kernel = _choose_kernel(args.q.dtype, args.k.layout, values, num_rows, args.tree_mask is not None, target)
    assert kernel is not None
    tiling = kernel.tiling
    operands = tiling.operands
    grid = _choose_grid(args, kernel, key_range is not None, target)
    q = pad_to(args.q, {-1: tiling.k.lanes}).reshape(grid.table_rows, -1)
    names = ("lengths", "q_lengths", "logit_scale", "v_scale", "sinks")
    mask = (
        tree.small_arrays(args, grid.geometry) if key_range is None else ranges.small_arrays(*key_range, grid)
    )
    inputs = Inputs(
        jnp.stack(operands.split_outside_kernel(q)),
        args.k.converted(tiling.k).data,
        None if args.v is None else args.v.converted(tiling.v).data,
        args.page_table,
        SmallArrays.of(**{name: getattr(args, name) for name in names}, **mask),
        args.layer[None],
    )
    rows = grid.blocks * grid.tile_rows if grid.split else grid.table_rows
    shapes = Results(
        jax.ShapeDtypeStruct((rows, tiling.v.lanes), jnp.float32 if grid.split else q.dtype),
        jax.ShapeDtypeStruct((rows,), jnp.float32),
        jax.ShapeDtypeStruct((grid.units, 2), jnp.int32) if grid.split else None,
    )
    results = kernel.run(
        grid,
        inputs,
        out_type=(shapes,),
        target=target,
        blocks=grid.blocks,
        resident_blocks=kernel.resident_blocks,
        approx_math=operands.q_terms == 1,
    )
    out, lse = merge_splits(grid, results, q.dtype, target) if grid.split else results[:2]
    return out.reshape(*shape, -1)[..., : args.value_dim], lse.reshape(shape)


def _choose_grid(args: PagedAttentionArgs, kernel: _Kernel, has_ranges: bool, target: Target) -> Grid:
    batch, num_queries, num_heads, _ = args.q.shape
    ratio = num_heads // args.k.heads
    tiling = kernel.tiling
    blocks_at_once = card_for(target).multiprocessors * kernel.resident_blocks
    geometry = AttentionGeometry(tiling, args.masking, ratio, args.tree_mask is not None, has_ranges)
    grid = Grid(geometry, batch, num_queries, args.k.heads)
    # A prefill that leaves only a few SMs idle would lose more to its partial results.
    is_prefill = num_queries > 1 and num_queries * ratio > ROWS
    if has_ranges or (is_prefill and 8 * grid.blocks >= 7 * blocks_at_once):
        return grid
    most_tiles = pl.cdiv(args.page_table.shape[1] * tiling.k.rows, tiling.block_kv)
    parts = choose_parts(grid.units, grid.heads, most_tiles, blocks_at_once, config_for(plan.Config, target))
    return dataclasses.replace(grid, parts=parts)
