"""Scatters token rows into pages, in place.

One block owns up to 16 KiB of consecutive tokens. It issues all their loads, then stores each `[G, D]` row
that has a page. Nothing else in the pool is touched. Bound by memory bandwidth in prefill, by the launch in
decode.

The page table follows PagedAttention (arXiv:2309.06180).
"""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.args.cache import PagedStoreArgs, PagedStoreSpec
from jaxops._core.config import config_for
from jaxops._core.fused_pool import FusedPool
from jaxops._core.pool import PageLayout, Pool, as_pool, copy_drawback
from jaxops._core.sizes import floor_pow2
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.lib.launch import launch_in_place, store
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import (
    BLOCK_VECTORS,
    Index,
    Ref,
    block_index,
    for_pieces,
    load_tile,
    move_support,
    vector_length,
)


@dataclasses.dataclass(frozen=True)
class Config:
    block_vectors: int = BLOCK_VECTORS
    block_tokens: int = 8


def _unfolded(layout: PageLayout) -> PageLayout:
    return layout if layout.fold == 1 else layout.padded(layout.page_size, layout.head_dim)


def support(spec: PagedStoreSpec, target: Target) -> Support:
    refusal = move_support(target, spec.layout.stored_dtype).refusal
    return Support(refusal, copy_drawback(spec.layout, _unfolded(spec.layout)))


def paged_cache_store(args: PagedStoreArgs, target: Target) -> Pool:
    if isinstance(args.pool, FusedPool):  # It is plain pages of one head, which is as wide as a token.
        data = args.pool.data
        pages = as_pool(data.reshape(len(data), 1, data.shape[1], -1))
        update = args.update.reshape(*args.update.shape[:-2], 1, -1)
        stored = paged_cache_store(args.replace(pool=pages, update=update), target)
        return args.pool.with_data(stored.data.reshape(data.shape))

    rows, writes = args.rows_and_writes()
    stored = args.pool.converted(_unfolded(args.pool.layout))
    each = args.update.shape[1] if args.starts is None else None
    page, slot = writes.destinations(len(rows), args.pool.pages, args.pool.layout.page_size, each)
    rows = stored.layout.encode(rows)
    num_rows, num_heads, width = rows.shape

    config = config_for(Config, target)
    vector = vector_length(rows.dtype, width)
    budget = config.block_vectors * vector
    tile_width = min(floor_pow2(width), budget)
    # Offsets inside one tile are 32-bit, and a contiguous cache's heads can lie further apart than that.
    reach = (2**31 - 1) // (stored.layout.rows * width * rows.dtype.itemsize)
    tile_heads = floor_pow2(min(num_heads, budget // tile_width, reach))
    block_tokens = min(budget // (tile_heads * tile_width), config.block_tokens, num_rows)

    def body(rows_ref: Ref, small: SmallArrays, layer_ref: Ref | None, pool_ref: Ref) -> None:
        (block,) = block_index()
        ids = [block * block_tokens + i for i in range(block_tokens)]
        safe_ids = [jnp.minimum(i, num_rows - 1) for i in ids]
        places = [(small.read("page", i), small.read("slot", i)) for i in safe_ids]
        layer = small.read("layer") if layer_ref is None else layer_ref[0]

        def move(head_range: pl.Slice, columns: pl.Slice) -> None:
            tiles = [load_tile(rows_ref.at[i, head_range, columns], vector) for i in safe_ids]
            for i, (page, slot), tile in zip(ids, places, tiles, strict=True):

                @pl.when((i < num_rows) & (page < args.pool.pages))
                def _(page: Array = page, slot: Array = slot, tile: Array = tile) -> None:
                    store(pool_ref.at[layer, page, head_range, slot, columns], tile)

        def move_heads(head: Index, size: int) -> None:
            for_pieces(width, tile_width, lambda *columns: move(pl.ds(head, size), pl.ds(*columns)))

        for_pieces(num_heads, tile_heads, move_heads)

    blocks = pl.cdiv(num_rows, block_tokens)
    kernel = launch_in_place(
        body, name="paged_cache_store", target=target, blocks=blocks, auto_barriers=False
    )
    if args.layer_is_traced:  # As an operand of its own, it would take a launch to clamp.
        data, _ = kernel(rows, SmallArrays.of(page=page, slot=slot, layer=args.layer), None, stored.data)
    else:
        data, _ = kernel(rows, SmallArrays.of(page=page, slot=slot), args.layer[None], stored.data)
    return stored.with_data(data).converted(args.pool.layout)
