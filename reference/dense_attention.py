"""Attention under any mask, with a bias and dropout, as `jax.nn.dot_product_attention` and Flax define it."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.reference.sparse_attention import capped

HIDDEN_LOGIT = -0.7 * float(jnp.finfo(jnp.float32).max)
"""It is finite, so a query that sees no key weighs them all alike."""


def dense_attention(
    q: Array,
    k: Array,
    v: Array,
    visible: Array,
    scale: Array,
    soft_cap: float | None,
    bias: Array | None,
    dropout: Array | None,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `visible`, `bias` and dropout's factors broadcast to `[B, H, T, S]`."""
    (batch, queries, heads, dim), (_, keys, groups, value_dim) = q.shape, v.shape
    grouped = q.reshape(batch, queries, groups, heads // groups, dim)
    products = jnp.einsum("btgrd,bsgd->bgrts", grouped, k, preferred_element_type=jnp.float32)
    logits = capped(scale * products.reshape(batch, heads, queries, keys), soft_cap)
    logits = jnp.where(visible, logits if bias is None else logits + bias.astype(jnp.float32), HIDDEN_LOGIT)

    weights = jax.nn.softmax(logits) if dropout is None else jax.nn.softmax(logits) * dropout
    weights = weights.astype(v.dtype).reshape(products.shape)
    out = jnp.einsum("bgrts,bsgd->btgrd", weights, v).reshape(batch, queries, heads, value_dim)
    return out, jax.nn.logsumexp(logits, 3).swapaxes(1, 2)
