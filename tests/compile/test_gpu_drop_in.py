"""`dot_product_attention` with Flax's dense mask on an H100, through the real compiler."""

import jax.numpy as jnp

import jaxops
from jaxops._cli.bench.case import scratch_of
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import BF16, MIB, K, normal
from jaxops._cli.cases.range_attention import with_backward
from tests.compile.cases import for_compiler
from tests.compile.gpu_compiler import compile_on
from tests.support.marks import in_the_rest


@in_the_rest
def test_a_mask_keeps_the_kernels_and_stores_no_logits():
    def attend(q, k, v, ids):
        mask = (ids[:, :, None] == ids[:, None])[:, None]
        return jaxops.dot_product_attention(q, k, v, mask=mask, is_causal=True)

    q, k = (normal(BF16, 1, 8 * K, heads, 128) for heads in (32, 8))
    call = Call(attend, dict(q=q, k=k, v=k, ids=normal(jnp.float32, 1, 8 * K)), differentiated=3)
    compiled, reports = compile_on("h100", for_compiler(with_backward(call)), implementation=None)
    assert {"range_dq", "range_dk"} < {report.name for report in reports}
    assert scratch_of(compiled) < 1024 * MIB  # The float32 logits would take 8 GiB.
