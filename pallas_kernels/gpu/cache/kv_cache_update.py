"""Writes rows into a contiguous cache, in place.

A contiguous cache is a pool with one page per sequence, so this runs the kernel of `paged_cache_store` on
that view. The reshapes are free on a GPU.
"""

import math

from jax import Array

from jaxops._core.args.cache import KVCacheArgs, KVCacheSpec
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.one_page import store_as_pages
from jaxops.pallas_kernels.gpu.cache.paged_cache_store import paged_cache_store
from jaxops.pallas_kernels.gpu.lib import tiles


def support(spec: KVCacheSpec, target: Target) -> Support:
    refusal = tiles.move_support(target, spec.cache.dtype).refusal
    return Support(refusal, "XLA writes these rows in place too, and fuses the write with what computes them")


def kv_cache_update(args: KVCacheArgs, target: Target) -> Array:
    width = math.prod(args.update.shape[args.axis + 1 :])
    return store_as_pages(paged_cache_store, args, width, target)
