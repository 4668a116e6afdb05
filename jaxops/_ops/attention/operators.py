"""The implementations of paged attention."""

from jax import Array

from jaxops._core.args.attention import PagedAttentionArgs, PagedAttentionSpec
from jaxops._cpu import attention as cpu
from jaxops._cpu import library
from jaxops._dispatch.operator import Kernel, Operator
from jaxops._xla import paged_attention as xla
from jaxops.reference import _operators as reference


def _gpu_kernel() -> Kernel[PagedAttentionSpec, PagedAttentionArgs, tuple[Array, Array]]:
    from jaxops.pallas_kernels.gpu.attention import paged_attention as kernel
    from jaxops.pallas_kernels.gpu.attention import plan

    return Kernel(kernel.support, kernel.paged_attention, plan.Config)


def _tpu_kernel() -> Kernel[PagedAttentionSpec, PagedAttentionArgs, tuple[Array, Array]]:
    from jaxops.pallas_kernels.tpu.attention import paged_attention as kernel

    return Kernel(kernel.support, kernel.paged_attention, kernel.Config)


def _cpu_kernel() -> Kernel[PagedAttentionSpec, PagedAttentionArgs, tuple[Array, Array]]:
    library.load()
    return Kernel(cpu.support, cpu.paged_attention)


PAGED_ATTENTION = Operator(
    "paged_attention",
    reference=reference.paged_attention,
    xla=xla.paged_attention,
    xla_config=xla.Config,
    gpu=_gpu_kernel,
    tpu=_tpu_kernel,
    cpu=_cpu_kernel,
    multiplies=True,
)
