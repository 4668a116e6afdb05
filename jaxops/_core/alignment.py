"""Keeps a pool that was cut from a larger array where a GPU kernel can read it.

XLA hands a kernel a slice as a pointer into the array that it was cut from, whatever its offset, and Mosaic
GPU assumes that every pointer is aligned. The launch has XLA copy any slice but a pool's, since `pools[1]`
must cost nothing. Only the caller's own program shows where a pool was cut, so that is looked at here.
"""

import math
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

BUFFER_ALIGNMENT = 256
"""In bytes. XLA allocates a GPU's buffers at multiples of this."""

_CUTS = ("stablehlo.slice", "stablehlo.dynamic_slice")
_VIEWS = (
    "stablehlo.reshape",
    "stablehlo.broadcast_in_dim",
    "stablehlo.bitcast_convert",
    "stablehlo.transpose",
)

_aligned_p = core.Primitive("jaxops_aligned")


def aligned(pages: Array) -> Array:
    """Returns `pages`. On a GPU that is a copy, if they are a slice that may start at an odd byte."""
    return _aligned_p.bind(pages) if isinstance(pages, jax.core.Tracer) else pages


def _starts_aligned(cut: Any) -> bool:
    """`cut` is an MLIR operation."""
    whole, part = cut.operands[0].type, cut.results[0].type
    element_bytes = whole.element_type.width // 8
    strides = [element_bytes * math.prod(whole.shape[axis + 1 :]) for axis in range(whole.rank)]
    if cut.name == "stablehlo.slice":
        starts = cut.attributes["start_indices"]
        offsets = [sum(start * stride for start, stride in zip(starts, strides, strict=True))]
    else:  # It may start at any index of an axis that it does not take whole.
        offsets = [stride for axis, stride in enumerate(strides) if part.shape[axis] < whole.shape[axis]]
    return all(offset % BUFFER_ALIGNMENT == 0 for offset in offsets)


def _lower_for_gpu(context: mlir.LoweringRuleContext, pages: Any) -> list[Any]:
    source = pages
    while isinstance(source, ir.OpResult) and (op := source.owner.operation).name in (*_CUTS, *_VIEWS):
        if op.name in _CUTS and not _starts_aligned(op):
            return mlir.lower_fun(lax.optimization_barrier, multiple_results=False)(context, pages)
        source = op.operands[0]
    return [pages]


_aligned_p.def_impl(lambda pages: pages)
_aligned_p.def_abstract_eval(lambda pages: pages)
mlir.register_lowering(_aligned_p, lambda _, pages: [pages])
# A cached rule is lowered in a function of its own, and would not see where its operand comes from.
mlir.register_lowering(_aligned_p, _lower_for_gpu, platform="cuda", cacheable=False)
batching.fancy_primitive_batchers[_aligned_p] = lambda _, args, axes: (_aligned_p.bind(*args), axes[0])
ad.primitive_jvps[_aligned_p] = lambda primals, tangents: (_aligned_p.bind(*primals), tangents[0])
