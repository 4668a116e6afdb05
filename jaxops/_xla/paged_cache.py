"""Gathers and scatters on a pool as it is stored, so that no layer is sliced out or converted."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.pool import Pool
from jaxops._core.ragged import Writes
from jaxops._core.scaling import dequantize
from jaxops._core.sizes import ceil_div


def paged_cache_load(
    pool: Pool,
    page_table: Array,
    lengths: Array,
    layer: Array,
    scale: Array | None,
    *,
    max_len: int,
    layout: str,
    dtype: DTypeLike,
) -> Array:
    page_size = pool.layout.page_size
    page_table = page_table[:, : ceil_div(max_len, page_size)]
    pages = pool.layout.decode_pages(pool.data.at[layer, page_table].get(mode="clip"))
    position = jnp.arange(page_table.shape[1] * page_size, dtype=jnp.int32).reshape(1, -1, page_size)
    stored = ((page_table >= 0) & (page_table < pool.pages))[..., None] & (position < lengths[:, None, None])
    pages = dequantize(pages, None if scale is None else scale.reshape(1, 1, -1, 1, 1), dtype)
    pages = jnp.where(stored[:, :, None, :, None], pages, jnp.zeros((), dtype))

    axes = {"B": [0], "S": [1, 3], "G": [2], "D": [4]}
    where = layout.index("S")
    tokens = lax.collapse(pages.transpose([a for name in layout for a in axes[name]]), where, where + 2)
    return lax.slice_in_dim(tokens, 0, max_len, axis=where)


def paged_cache_store(pool: Pool, rows: Array, writes: Writes, layer: Array) -> Pool:
    layout = pool.layout
    page, slot = writes.destinations(len(rows), pool.pages, layout.page_size)
    row, phase = jnp.divmod(slot, layout.fold)
    corners = jnp.stack([jnp.broadcast_to(layer, page.shape), page, row, phase * layout.head_dim], -1)
    indexed = (0, 1, 3, 4) if layout.fold > 1 else (0, 1, 3)
    numbers = lax.ScatterDimensionNumbers((1, 2), (0, 1, 3), indexed)
    data = lax.scatter(pool.data, corners[:, : len(indexed)], layout.encode(rows), numbers, mode="drop")
    return pool.with_data(data)
