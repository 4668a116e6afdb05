"""The implementations of the cache operators."""

from jax import Array

from jaxops._core.args.cache import (
    KVCacheArgs,
    KVCacheSpec,
    PagedLoadArgs,
    PagedLoadSpec,
    PagedStoreArgs,
    PagedStoreSpec,
)
from jaxops._core.pool import Pool
from jaxops._dispatch.operator import Kernel, Operator
from jaxops._xla import kv_cache as xla_contiguous
from jaxops._xla import paged_cache as xla_paged
from jaxops.reference import _operators as reference


def _update_gpu_kernel() -> Kernel[KVCacheSpec, KVCacheArgs, Array]:
    from jaxops.pallas_kernels.gpu.cache import kv_cache_update as kernel

    return Kernel(kernel.support, kernel.kv_cache_update)


def _update_tpu_kernel() -> Kernel[KVCacheSpec, KVCacheArgs, Array]:
    from jaxops.pallas_kernels.tpu.cache import kv_cache_update as kernel

    return Kernel(kernel.support, kernel.kv_cache_update)


KV_CACHE_UPDATE = Operator(
    "kv_cache_update",
    reference=reference.kv_cache_update,
    xla=xla_contiguous.kv_cache_update,
    gpu=_update_gpu_kernel,
    tpu=_update_tpu_kernel,
)


def _shift_gpu_kernel() -> Kernel[KVCacheSpec, KVCacheArgs, Array]:
    from jaxops.pallas_kernels.gpu.cache import kv_cache_shift as kernel

    return Kernel(kernel.support, kernel.kv_cache_shift)


def _shift_tpu_kernel() -> Kernel[KVCacheSpec, KVCacheArgs, Array]:
    from jaxops.pallas_kernels.tpu.cache import kv_cache_shift as kernel

    return Kernel(kernel.support, kernel.kv_cache_shift)


KV_CACHE_SHIFT = Operator(
    "kv_cache_shift",
    reference=reference.kv_cache_shift,
    gpu=_shift_gpu_kernel,
    tpu=_shift_tpu_kernel,
)


def _load_gpu_kernel() -> Kernel[PagedLoadSpec, PagedLoadArgs, Array]:
    from jaxops.pallas_kernels.gpu.cache import paged_cache_load as kernel

    return Kernel(kernel.support, kernel.paged_cache_load, kernel.Config)


def _load_tpu_kernel() -> Kernel[PagedLoadSpec, PagedLoadArgs, Array]:
    from jaxops.pallas_kernels.tpu.cache import paged_cache_load as kernel

    return Kernel(kernel.support, kernel.paged_cache_load, kernel.Config)


PAGED_CACHE_LOAD = Operator(
    "paged_cache_load",
    reference=reference.paged_cache_load,
    xla=xla_paged.paged_cache_load,
    gpu=_load_gpu_kernel,
    tpu=_load_tpu_kernel,
)


def _store_gpu_kernel() -> Kernel[PagedStoreSpec, PagedStoreArgs, Pool]:
    from jaxops.pallas_kernels.gpu.cache import paged_cache_store as kernel

    return Kernel(kernel.support, kernel.paged_cache_store)


def _store_tpu_kernel() -> Kernel[PagedStoreSpec, PagedStoreArgs, Pool]:
    from jaxops.pallas_kernels.tpu.cache import paged_cache_store as kernel

    return Kernel(kernel.support, kernel.paged_cache_store)


PAGED_CACHE_STORE = Operator(
    "paged_cache_store",
    reference=reference.paged_cache_store,
    xla=xla_paged.paged_cache_store,
    gpu=_store_gpu_kernel,
    tpu=_store_tpu_kernel,
)
