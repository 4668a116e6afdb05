"""A contiguous cache seen as a pool in which each sequence has one page."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.cache import KVCacheArgs, PagedStoreArgs
from jaxops._core.pool import Pool, as_pool
from jaxops._core.target import Target


def store_as_pages(
    store: Callable[[PagedStoreArgs, Target], Pool], args: KVCacheArgs, width: int, target: Target
) -> Array:
    """`kv_cache_update` through a `paged_cache_store` kernel, each position cut into rows of `width`."""
    step = args.step
    sequences = len(args.update) if args.axis else 1
    heads, rows_each = (
        math.prod(args.update.shape[1 : args.axis]),
        math.prod(args.update.shape[args.axis + 1 :]) // width,
    )
    length, count = args.stack.shape[1 + args.axis], args.update.shape[args.axis]
    pool = as_pool(args.stack.reshape(len(args.stack), sequences, heads, length * rows_each, width))
    rows = (
        args.update.reshape(sequences, heads, count * rows_each, width)
        .swapaxes(1, 2)
        .reshape(-1, heads, width)
    )

    step = jnp.broadcast_to(step, (sequences,))
    counts = jnp.where(step < 0, 0, jnp.minimum(count, length - step))
    ids = jnp.arange(sequences, dtype=jnp.int32)
    as_pages = PagedStoreArgs(
        pool,
        rows,
        page_table=ids[:, None],
        starts=ids * count * rows_each,
        counts=counts * rows_each,
        step=jnp.maximum(step, 0) * rows_each,
        layer=args.layer,
    )
    return store(as_pages, target).data.reshape(args.stack.shape)
