"""Gathers and scatters on a pool as it is stored, so that no layer is sliced out or converted."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.cache import PagedLoadArgs, PagedStoreArgs
from jaxops._core.fused_pool import FusedPool
from jaxops._core.pool import Pool
from jaxops._core.scaling import dequantize
from jaxops._core.sizes import ceil_div
from jaxops._core.target import Target


def paged_cache_load(args: PagedLoadArgs, target: Target) -> Array:
    page_table = args.page_table
    page_size = args.pool.layout.page_size
    page_table = page_table[:, : ceil_div(args.max_len, page_size)]
    pages = args.pool.layout.decode_pages(args.pool.data.at[args.layer, page_table].get(mode="clip"))
    position = jnp.arange(page_table.shape[1] * page_size, dtype=jnp.int32).reshape(1, -1, page_size)
    stored = ((page_table >= 0) & (page_table < args.pool.pages))[..., None] & (
        position < args.lengths[:, None, None]
    )
    pages = dequantize(pages, None if args.scale is None else args.scale.reshape(1, 1, -1, 1, 1), args.dtype)
    pages = jnp.where(stored[:, :, None, :, None], pages, jnp.zeros((), args.dtype))

    axes = {"B": [0], "S": [1, 3], "G": [2], "D": [4]}
    where = args.layout.index("S")
    tokens = lax.collapse(pages.transpose([a for name in args.layout for a in axes[name]]), where, where + 2)
    return lax.slice_in_dim(tokens, 0, args.max_len, axis=where)


def paged_cache_store(args: PagedStoreArgs, target: Target) -> Pool:
    rows, writes = args.rows_and_writes()
    layout = args.pool.layout
    page, slot = writes.destinations(len(rows), args.pool.pages, layout.page_size)
    if isinstance(args.pool, FusedPool):
        tokens = rows.reshape(len(rows), *args.pool.data.shape[2:])
        return args.pool.with_data(args.pool.data.at[page, slot].set(tokens, mode="drop"))
    row, phase = jnp.divmod(slot, layout.fold)
    corners = jnp.stack([jnp.broadcast_to(args.layer, page.shape), page, row, phase * layout.head_dim], -1)
    indexed = (0, 1, 3, 4) if layout.fold > 1 else (0, 1, 3)
    numbers = lax.ScatterDimensionNumbers((1, 2), (0, 1, 3), indexed)
    data = lax.scatter(args.pool.data, corners[:, : len(indexed)], layout.encode(rows), numbers, mode="drop")
    return args.pool.with_data(data)
