"""The implementations of the cache operators."""

from jaxops._core.args.cache import KVCacheSpec, PagedLoadSpec, PagedStoreSpec
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._xla import kv_cache as xla_contiguous
from jaxops._xla import paged_cache as xla_paged
from jaxops.reference import _operators as reference

KV_CACHE_UPDATE = Operator(
    "kv_cache_update",
    spec=KVCacheSpec,
    reference=reference.kv_cache_update,
    xla=xla_contiguous.kv_cache_update,
    gpu=LazyKernel("cache.kv_cache_update:kv_cache_update"),
    tpu=LazyKernel("cache.kv_cache_update:kv_cache_update"),
)


KV_CACHE_SHIFT = Operator(
    "kv_cache_shift",
    spec=KVCacheSpec,
    reference=reference.kv_cache_shift,
    gpu=LazyKernel("cache.kv_cache_shift:kv_cache_shift"),
    tpu=LazyKernel("cache.kv_cache_shift:kv_cache_shift"),
)


PAGED_CACHE_LOAD = Operator(
    "paged_cache_load",
    spec=PagedLoadSpec,
    reference=reference.paged_cache_load,
    xla=xla_paged.paged_cache_load,
    gpu=LazyKernel("cache.paged_cache_load:paged_cache_load", config="Config"),
    tpu=LazyKernel("cache.paged_cache_load:paged_cache_load", config="Config"),
)


PAGED_CACHE_STORE = Operator(
    "paged_cache_store",
    spec=PagedStoreSpec,
    reference=reference.paged_cache_store,
    xla=xla_paged.paged_cache_store,
    gpu=LazyKernel("cache.paged_cache_store:paged_cache_store"),
    tpu=LazyKernel("cache.paged_cache_store:paged_cache_store"),
    cpu=LazyKernel("paged_cache:paged_cache_store"),
)
