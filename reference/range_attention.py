"""Dense attention under a mask: all the logits, then a softmax."""

import jax.numpy as jnp
from jax import Array

from jaxops.reference.sparse_attention import capped, softmax


def range_attention(
    q: Array, k: Array, v: Array, visible: Array, scale: Array, sinks: Array, soft_cap: float | None = None
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `visible` is `[B, T, S]`; a head with no sink has -inf in `sinks`."""
    ratio = q.shape[2] // k.shape[2]
    sees = visible.any(2)[..., None, None]
    is_seen = visible.any(1)[..., None, None]
    queries = jnp.where(sees, q.astype(jnp.float32), 0)
    keys, values = (jnp.where(is_seen, x.astype(jnp.float32), 0).repeat(ratio, 2) for x in (k, v))

    logits = capped(scale * jnp.einsum("bthd,bshd->bths", queries, keys), soft_cap)
    weights, lse = softmax(jnp.where(visible[:, :, None], logits, -jnp.inf), sinks)
    out = jnp.einsum("bths,bshd->bthd", weights, values)
    return jnp.where(sees, out, 0).astype(q.dtype), lse
