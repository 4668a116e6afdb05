"""Writes rows into a contiguous cache, in place.

A contiguous cache is a pool with one page per sequence, so this runs the kernel of `paged_cache_store` on
that view. The view keeps the last axis as the lanes, which makes it free for a cache of whole tiles.
"""

import math

from jax import Array

from jaxops._core.args.cache import KVCacheArgs, KVCacheSpec, PagedStoreSpec
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES, PageLayout
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.one_page import store_as_pages
from jaxops.pallas_kernels.tpu.cache import paged_cache_store as store


def support(spec: KVCacheSpec, target: Target) -> Support:
    lanes = math.prod(spec.cache.shape[spec.axis + 1 :][-1:])
    refusal = store.support(PagedStoreSpec(PageLayout.plain(spec.cache.dtype, 1, lanes)), target).refusal
    if lanes % TPU_LANES or spec.cache.shape[-2] % TPU_SUBLANES:
        return Support(
            refusal, f"the kernel would copy the cache, since {spec.cache.shape} is not made of whole tiles"
        )
    return Support(refusal)


def kv_cache_update(args: KVCacheArgs, target: Target) -> Array:
    lanes = math.prod(args.update.shape[args.axis + 1 :][-1:])
    return store_as_pages(store.paged_cache_store, args, lanes, target)
