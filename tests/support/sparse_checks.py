"""Runs `sparse_attention` forwards and backwards, and holds it to the oracle."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import assert_near
from tests.support.oracle import BF16, F16, F32, normal

TOLERANCE = {F32: 1e-4, BF16: 2e-2, F16: 3e-3}


def run(q, k, v, indices, dout, dlse=0.0, sinks=None, **options):
    """The output, the lse, and the gradients in the oracle's order."""

    def attend(q, k, values, sinks):
        values = v if values is None else values
        return jaxops.sparse_attention(q, k, values, indices, sinks=sinks, return_lse=True, **options)

    results, backward = jax.vjp(attend, q, k, None if isinstance(v, int) else v, sinks)
    return [*results, *jax.tree.leaves(backward((dout, jnp.full_like(results[1], dlse))))]


def assert_agrees(q, k, v, indices, sinks=None, deterministic=True, soft_cap=None, **selection):
    """`selection` is `block_size` and `key_range`. Blocks are whole but for that range."""
    dout = normal(4, (*q.shape[:3], v if isinstance(v, int) else v.shape[3]), q.dtype)
    dlse, tolerance = normal(5, q.shape[:3]), max(TOLERANCE[x.dtype.type] for x in (q, k))
    out, lse, *gradients = run(
        q,
        k,
        v,
        indices,
        dout,
        dlse,
        sinks,
        deterministic=deterministic,
        causal=False,
        soft_cap=soft_cap,
        **selection,
    )
    indices = oracle.listed_singly(indices, **selection)
    expected = oracle.sparse_attention(q, k, v, indices, sinks=sinks, soft_cap=soft_cap)
    assert (out.dtype, lse.dtype, gradients[0].dtype, gradients[1].dtype) == (q.dtype, F32, q.dtype, k.dtype)
    np.testing.assert_allclose(lse, expected[1], atol=1e-4)
    wanted = oracle.sparse_attention_grad(q, k, v, indices, dout, dlse, sinks=sinks, soft_cap=soft_cap)
    assert_near([out, *gradients], [expected[0], *wanted], tolerance)


def tile(implementation):
    """How many slots the interpreted kernel takes at once."""
    return 8 if implementation == "tpu" else 64
