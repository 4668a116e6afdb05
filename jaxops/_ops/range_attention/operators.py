"""The implementations of `range_attention` and of its gradient."""

from jaxops._core.args.range_attention import RangeSpec
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._xla import range_attention as xla
from jaxops.reference import _operators as reference

RANGE_ATTENTION = Operator(
    "range_attention",
    spec=RangeSpec,
    reference=reference.range_attention,
    xla=xla.range_attention,
    xla_config=xla.Config,
    gpu=LazyKernel("range_attention.forward:range_attention", config="flash.ranges.grid:Config"),
    tpu=LazyKernel("range_attention.forward:range_attention", support="range_attention.tiling:support"),
    cpu=LazyKernel("attention:range_attention", support="range_support"),
    multiplies=True,
)


RANGE_ATTENTION_GRAD = Operator(
    "range_attention_grad",
    spec=RangeSpec,
    reference=reference.range_attention_grad,
    xla=xla.range_attention_grad,
    gpu=LazyKernel("range_attention.backward:range_attention_grad"),
    tpu=LazyKernel("range_attention.backward:range_attention_grad", support="range_attention.tiling:support"),
    forward=RANGE_ATTENTION,
    multiplies=True,
)
