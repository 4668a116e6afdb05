"""Scatters token rows into pages, in place.

One block owns up to 16 KiB of consecutive tokens. It issues all their loads, then stores each `[G, D]` row
that has a page. Nothing else in the pool is touched. Bound by memory bandwidth in prefill, by the launch
in decode.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.args.cache import PagedStoreArgs, PagedStoreSpec
from jaxops._core.config import config_for
from jaxops._core.pool import PageLayout, Pool, copy_drawback
from jaxops._core.sizes import ceil_div, floor_pow2
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.lib import tiles as tiles_lib
from jaxops.pallas_kernels.gpu.lib.launch import launch_in_place, store
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref


@dataclasses.dataclass(frozen=True)
class Config:
    block_vectors: int = tiles_lib.BLOCK_VECTORS
    block_tokens: int = 8


def _unfolded(layout: PageLayout) -> PageLayout:
    return layout if layout.fold == 1 else layout.padded(layout.page_size, layout.head_dim)


def support(spec: PagedStoreSpec, target: Target) -> Support:
    refusal = tiles_lib.move_support(target, spec.layout.stored_dtype).refusal
    return Support(refusal, copy_drawback(spec.layout, _unfolded(spec.layout)))


def paged_cache_store(args: PagedStoreArgs, target: Target) -> Pool:
    layer = args.layer
    rows, writes = args.rows_and_writes()
    stored = args.pool.converted(_unfolded(args.pool.layout))
    page, slot = writes.destinations(len(rows), args.pool.pages, args.pool.layout.page_size)
    rows = stored.layout.encode(rows)
    count, heads, width = rows.shape

    config, vector = config_for(Config, target), tiles_lib.vector_length(rows.dtype, width)
    budget = config.block_vectors * vector
    tile_width = min(floor_pow2(width), budget)
    # Offsets inside one tile are 32-bit, and a contiguous cache's heads can lie further apart than that.
    reach = (2**31 - 1) // (stored.layout.rows * width * rows.dtype.itemsize)
    tile_heads = floor_pow2(min(heads, budget // tile_width, reach))
    tokens = min(budget // (tile_heads * tile_width), config.block_tokens, count)

    def body(rows_ref: Ref, page_ref: Ref, slot_ref: Ref, layer_ref: Ref, pool_ref: Ref) -> None:
        (block,) = tiles_lib.block_index()
        ids = [block * tokens + i for i in range(tokens)]
        safe_ids = [jnp.minimum(i, count - 1) for i in ids]
        places = [(page_ref[i], slot_ref[i]) for i in safe_ids]
        layer = layer_ref[0]

        def move(head_range: pl.Slice, columns: pl.Slice) -> None:
            tiles = [tiles_lib.load_tile(rows_ref.at[i, head_range, columns], vector) for i in safe_ids]
            for i, (page, slot), tile in zip(ids, places, tiles, strict=True):

                @pl.when((i < count) & (page < args.pool.pages))
                def _(page: Array = page, slot: Array = slot, tile: Array = tile) -> None:
                    store(pool_ref.at[layer, page, head_range, slot, columns], tile)

        def move_heads(head: Index, size: int) -> None:
            tiles_lib.for_pieces(width, tile_width, lambda *columns: move(pl.ds(head, size), pl.ds(*columns)))

        tiles_lib.for_pieces(heads, tile_heads, move_heads)

    blocks = ceil_div(count, tokens)
    kernel = launch_in_place(
        body, name="paged_cache_store", target=target, blocks=blocks, auto_barriers=False
    )
    data, _ = kernel(rows, page, slot, layer[None], stored.data)
    return stored.with_data(data).converted(args.pool.layout)
