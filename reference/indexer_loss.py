"""`KL(p || softmax(scores))`, where `p` is the attention summed over heads and normalised."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.reference.lightning_indexer import index_scores
from jaxops.reference.sparse_attention import softmax


def attention_mass(logits: Array, valid: Array, sinks: Array, lse: Array | None) -> Array:
    """The weights of `[B, T, H, K]` logits, summed over heads. `lse` is by default that with the sinks."""
    logits = jnp.where(valid[:, :, None], logits, -jnp.inf)
    weights = softmax(logits, sinks)[0] if lse is None else jnp.exp(logits - lse[..., None])
    return jnp.where(valid, weights.sum(2), 0)


def rescaled(own: Array, lse: Array, axis: int) -> Array:
    """`lse`, moved by one amount for all the heads along `axis`, so that the best one's keys weigh 1.

    `own` is the log-sum-exp of those keys alone. The target is normalised, so it stays as it is, but its
    weights can then no longer all underflow.
    """
    shift = (own - lse).max(axis, keepdims=True)
    return lse + jnp.where(jnp.isfinite(shift), shift, 0)


def divergence(scores: Array, mass: Array, valid: Array) -> Array:
    """Over the last axis's `valid` entries. `mass` carries no gradient; a row without any gives 0."""
    mass = jax.lax.stop_gradient(jnp.where(valid, mass, 0))
    target = jnp.where(mass == 0, 0, mass / mass.sum(-1, keepdims=True))
    predicted = jax.nn.log_softmax(jnp.where(valid, scores.astype(jnp.float32), jnp.finfo(jnp.float32).min))
    return jnp.where(target == 0, 0, target * (jnp.log(target) - predicted)).sum(-1)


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
) -> tuple[Array, Array]:
    """The loss, and the log-sum-exp that it used."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]).astype(jnp.float32)
    logits = scale * jnp.einsum("btgrd,bsgd->btgrs", grouped, k.astype(jnp.float32))
    logits = jnp.where(visible[:, :, None], jax.lax.collapse(logits, 2, 4), -jnp.inf)
    own = jax.nn.logsumexp(logits, 3)
    lse = rescaled(own, jnp.logaddexp(own, sinks[None, None]) if lse is None else lse, 2)
    mass = attention_mass(logits, visible, sinks, lse)
    return divergence(index_scores(index_q, index_k, weights, visible), mass, visible), lse
