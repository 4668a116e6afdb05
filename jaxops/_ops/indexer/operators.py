"""The implementations of the lightning indexer and of its gradient."""

from jax import Array

from jaxops._core.args.indexer import IndexerArgs, IndexerGradArgs, IndexerGradSpec, IndexerSpec
from jaxops._cpu import library
from jaxops._cpu import selection as cpu
from jaxops._dispatch.operator import Kernel, Operator
from jaxops._xla import lightning_indexer as xla
from jaxops._xla import lightning_indexer_grad as xla_grad
from jaxops.reference import _operators as reference


def _gpu_kernel() -> Kernel[IndexerSpec, IndexerArgs, tuple[Array, Array]]:
    from jaxops.pallas_kernels.gpu.indexer import lightning_indexer as kernel
    from jaxops.pallas_kernels.gpu.indexer import score_tiling

    return Kernel(kernel.support, kernel.lightning_indexer, score_tiling.Config)


def _tpu_kernel() -> Kernel[IndexerSpec, IndexerArgs, tuple[Array, Array]]:
    from jaxops.pallas_kernels.tpu.indexer import lightning_indexer as kernel

    return Kernel(kernel.support, kernel.lightning_indexer)


LIGHTNING_INDEXER = Operator(
    "lightning_indexer",
    reference=reference.lightning_indexer,
    xla=xla.lightning_indexer,
    xla_config=xla.Config,
    gpu=_gpu_kernel,
    tpu=_tpu_kernel,
    multiplies=True,
)


def _paged_gpu_kernel() -> Kernel[IndexerSpec, IndexerArgs, tuple[Array, Array]]:
    from jaxops.pallas_kernels.gpu.indexer import lightning_indexer as kernel
    from jaxops.pallas_kernels.gpu.indexer import score_tiling

    return Kernel(kernel.paged_support, kernel.lightning_indexer, score_tiling.Config)


def _paged_tpu_kernel() -> Kernel[IndexerSpec, IndexerArgs, tuple[Array, Array]]:
    from jaxops.pallas_kernels.tpu.indexer import lightning_indexer as kernel

    return Kernel(kernel.paged_support, kernel.lightning_indexer)


def _paged_cpu_kernel() -> Kernel[IndexerSpec, IndexerArgs, tuple[Array, Array]]:
    library.load()
    return Kernel(cpu.indexer_support, cpu.paged_lightning_indexer)


PAGED_LIGHTNING_INDEXER = Operator(
    "paged_lightning_indexer",
    reference=reference.lightning_indexer,
    xla=xla.lightning_indexer,
    xla_config=xla.Config,
    gpu=_paged_gpu_kernel,
    tpu=_paged_tpu_kernel,
    cpu=_paged_cpu_kernel,
    multiplies=True,
)


def _grad_gpu_kernel() -> Kernel[IndexerGradSpec, IndexerGradArgs, tuple[Array, Array, Array]]:
    from jaxops.pallas_kernels.gpu.indexer import lightning_indexer_grad as kernel

    return Kernel(kernel.support, kernel.lightning_indexer_grad)


def _grad_tpu_kernel() -> Kernel[IndexerGradSpec, IndexerGradArgs, tuple[Array, Array, Array]]:
    from jaxops.pallas_kernels.tpu.indexer import lightning_indexer_grad as kernel

    return Kernel(kernel.support, kernel.lightning_indexer_grad)


LIGHTNING_INDEXER_GRAD = Operator(
    "lightning_indexer_grad",
    reference=reference.lightning_indexer_grad,
    xla=xla_grad.lightning_indexer_grad,
    gpu=_grad_gpu_kernel,
    tpu=_grad_tpu_kernel,
    forward=LIGHTNING_INDEXER,
    multiplies=True,
)
