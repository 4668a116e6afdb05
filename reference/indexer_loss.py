"""`KL(p || softmax(scores))`, where `p` is the attention summed over heads and normalised."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.divergence import divergence, rescaled
from jaxops.reference.lightning_indexer import index_scores
from jaxops.reference.sparse_attention import capped, softmax


def attention_mass(logits: Array, valid: Array, sinks: Array, lse: Array | None) -> Array:
    """The weights of `[B, T, H, K]` logits, summed over heads. `lse` is by default that with the sinks."""
    logits = jnp.where(valid[:, :, None], logits, -jnp.inf)
    weights = softmax(logits, sinks)[0] if lse is None else jnp.exp(logits - lse[..., None])
    return jnp.where(valid, weights.sum(2), 0)


def indexer_warmup_loss(
    index_q: Array,
    index_k: Array,
    weights: Array,
    q: Array,
    k: Array,
    visible: Array,
    scale: Array,
    sinks: Array,
    lse: Array | None,
    soft_cap: float | None = None,
) -> tuple[Array, Array]:
    """The loss, and the log-sum-exp that it used."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]).astype(jnp.float32)
    logits = capped(scale * jnp.einsum("btgrd,bsgd->btgrs", grouped, k.astype(jnp.float32)), soft_cap)
    logits = jnp.where(visible[:, :, None], jax.lax.collapse(logits, 2, 4), -jnp.inf)
    own = jax.nn.logsumexp(logits, 3)
    lse = rescaled(own, jnp.logaddexp(own, sinks[None, None]) if lse is None else lse, 2)
    mass = attention_mass(logits, visible, sinks, lse)
    return divergence(index_scores(index_q, index_k, weights, visible), mass, visible), lse
