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
    """Runs `kv_cache_update` with a `paged_cache_store` kernel. Each position becomes rows of `width`."""
    num_sequences = len(args.update) if args.axis else 1
    num_heads = math.prod(args.update.shape[1 : args.axis])
    rows_per_token = math.prod(args.update.shape[args.axis + 1 :]) // width
    length = args.stack.shape[1 + args.axis]
    num_new = args.update.shape[args.axis]
    pool = as_pool(
        args.stack.reshape(len(args.stack), num_sequences, num_heads, length * rows_per_token, width)
    )
    rows = (
        args.update.reshape(num_sequences, num_heads, num_new * rows_per_token, width)
        .swapaxes(1, 2)
        .reshape(-1, num_heads, width)
    )

    step = jnp.broadcast_to(args.step, (num_sequences,))
    counts = jnp.where(step < 0, 0, jnp.minimum(num_new, length - step))
    ids = jnp.arange(num_sequences, dtype=jnp.int32)
    as_pages = PagedStoreArgs(
        pool,
        rows,
        page_table=ids[:, None],
        starts=ids * num_new * rows_per_token,
        counts=counts * rows_per_token,
        step=jnp.maximum(step, 0) * rows_per_token,
        layer=args.layer,
    )
    return store(as_pages, target).data.reshape(args.stack.shape)
