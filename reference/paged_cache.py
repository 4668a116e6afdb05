"""Pages are `[P, G, page_size, D]`; token `s` of sequence `b` lies in `page_table[b, s // page_size]`."""

import jax.numpy as jnp
from jax import Array


def _locate(pages: Array, page_table: Array, position: Array) -> tuple[Array, Array, Array]:
    """The page and the slot of each of `position` (`[B, N]`), and whether that page exists."""
    entry, slot = jnp.divmod(position, pages.shape[2])
    page = jnp.take_along_axis(page_table, entry, 1, mode="clip")
    return page, slot, (entry < page_table.shape[1]) & (page >= 0) & (page < pages.shape[0])


def paged_cache_load(pages: Array, page_table: Array, lengths: Array, max_len: int) -> tuple[Array, Array]:
    """The tokens, `[B, max_len, G, D]`, and which of them are stored, `[B, max_len]`."""
    position = jnp.broadcast_to(jnp.arange(max_len), (len(lengths), max_len))
    page, slot, exists = _locate(pages, page_table, position)
    stored = exists & (position < lengths[:, None])
    tokens = pages[page, :, slot]
    return jnp.where(stored[:, :, None, None], tokens, jnp.zeros_like(tokens)), stored


def paged_cache_store(pages: Array, page_table: Array, update: Array, step: Array, counts: Array) -> Array:
    row = jnp.arange(update.shape[1])[None]
    page, slot, exists = _locate(pages, page_table, step[:, None] + row)
    written = exists & (step[:, None] >= 0) & (row < counts[:, None])
    return pages.at[jnp.where(written, page, len(pages)), :, slot].set(update, mode="drop")
