"""The implementations of paged attention."""

from jaxops._core.args.attention import PagedAttentionSpec
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._xla import paged_attention as xla
from jaxops.reference import _operators as reference

PAGED_ATTENTION = Operator(
    "paged_attention",
    spec=PagedAttentionSpec,
    reference=reference.paged_attention,
    xla=xla.paged_attention,
    xla_config=xla.Config,
    gpu=LazyKernel("attention.paged_attention:paged_attention", config="flash.ranges.grid:Config"),
    tpu=LazyKernel("attention.paged_attention:paged_attention", config="Config"),
    cpu=LazyKernel("attention:paged_attention"),
    multiplies=True,
    invariant=("gpu", "cpu", "xla"),
    scaled_rows=("gpu", "tpu", "cpu"),
)
