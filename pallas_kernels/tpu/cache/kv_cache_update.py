"""Writes rows into a contiguous cache, in place.

A contiguous cache is a pool with one page per sequence, so this runs the kernel of `paged_cache_store` on
that view. The view keeps the last axis as the lanes, which makes it free for a cache of whole tiles.
"""

import math

import jax
from jax import Array

from jaxops._core.pool import TPU_LANES, TPU_SUBLANES, PageLayout
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.one_page import store_as_pages
from jaxops.pallas_kernels.tpu.cache import paged_cache_store as store


def support(target: Target, cache: jax.ShapeDtypeStruct, axis: int) -> Support:
    lanes = math.prod(cache.shape[axis + 1 :][-1:])
    refusal = store.support(target, PageLayout.plain(cache.dtype, 1, lanes)).refusal
    if lanes % TPU_LANES or cache.shape[-2] % TPU_SUBLANES:
        return Support(
            refusal, f"the kernel would copy the cache, since {cache.shape} is not made of whole tiles"
        )
    return Support(refusal)


def kv_cache_update(
    stack: Array, update: Array, step: Array, layer: Array, axis: int, *, target: Target
) -> Array:
    lanes = math.prod(update.shape[axis + 1 :][-1:])
    return store_as_pages(store.paged_cache_store, stack, update, step, layer, axis, lanes, target)
