"""A contiguous cache seen as a pool in which each sequence has one page."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._core.pool import Pool, as_pool
from jaxops._core.ragged import Writes
from jaxops._core.target import Target


def store_as_pages(
    store: Callable[..., Pool],
    stack: Array,
    update: Array,
    step: Array,
    layer: Array,
    axis: int,
    width: int,
    target: Target,
) -> Array:
    """`kv_cache_update` through a `paged_cache_store` kernel, each position cut into rows of `width`."""
    sequences = len(update) if axis else 1
    heads, rows_each = math.prod(update.shape[1:axis]), math.prod(update.shape[axis + 1 :]) // width
    length, count = stack.shape[1 + axis], update.shape[axis]
    pool = as_pool(stack.reshape(len(stack), sequences, heads, length * rows_each, width))
    rows = update.reshape(sequences, heads, count * rows_each, width).swapaxes(1, 2).reshape(-1, heads, width)

    step = jnp.broadcast_to(step, (sequences,))
    counts = jnp.where(step < 0, 0, jnp.minimum(count, length - step))
    ids = jnp.arange(sequences, dtype=jnp.int32)
    writes = Writes(
        ids[:, None], ids * count * rows_each, counts * rows_each, jnp.maximum(step, 0) * rows_each
    )
    return store(pool, rows, writes, layer, target=target).data.reshape(stack.shape)
