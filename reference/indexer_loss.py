"""`KL(p || softmax(scores))`, where `p` is the attention summed over heads and normalised."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.reference.lightning_indexer import index_scores
from jaxops.reference.sparse_attention import softmax


def attention_mass(logits: Array, valid: Array, sinks: Array, lse: Array | None) -> tuple[Array, Array]:
    """The weights of `[B, T, H, K]` logits, summed over heads, and `lse`, by default the logits' own."""
    logits = jnp.where(valid[:, :, None], logits, -jnp.inf)
    weights, lse = softmax(logits, sinks) if lse is None else (jnp.exp(logits - lse[..., None]), lse)
    return jnp.where(valid, weights.sum(2), 0), lse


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
    mass, lse = attention_mass(jax.lax.collapse(logits, 2, 4), visible, sinks, lse)
    return divergence(index_scores(index_q, index_k, weights, visible), mass, visible), lse
