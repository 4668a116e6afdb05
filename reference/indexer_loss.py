"""`KL(p || softmax(scores))`, where `p` is the attention summed over heads and normalised."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.divergence import divergence, rescaled
from jaxops.reference.lightning_indexer import index_scores
from jaxops.reference.sparse_attention import capped, softmax


def attention_weights(logits: Array, sinks: Array, lse: Array | None) -> Array:
    """Of `[B, T, H, K]` logits, in which -inf is no key. `lse` is by default theirs, with the sinks."""
    if lse is None:
        return softmax(logits, sinks)[0]
    return jnp.where(logits == -jnp.inf, 0, jnp.exp(logits - lse[..., None]))


def block_sums(x: Array, block_size: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, block_size).sum(-1)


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
    block_size: int = 1,
) -> tuple[Array, Array]:
    """The loss, and the log-sum-exp that it used. A block counts if the query sees its last key."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]).astype(jnp.float32)
    logits = capped(scale * jnp.einsum("btgrd,bsgd->btgrs", grouped, k.astype(jnp.float32)), soft_cap)
    logits = jnp.where(visible[:, :, None], jax.lax.collapse(logits, 2, 4), -jnp.inf)
    lse = jnp.logaddexp(jax.nn.logsumexp(logits, 3), sinks[None, None]) if lse is None else lse
    sees = visible[:, :, block_size - 1 :: block_size]
    blocks = sees.shape[2]
    logits = jnp.where(sees.repeat(block_size, 2)[:, :, None], logits[..., : blocks * block_size], -jnp.inf)
    lse = rescaled(jax.nn.logsumexp(logits, 3), lse, 2)
    mass = block_sums(attention_weights(logits, sinks, lse).sum(2), block_size)
    return divergence(index_scores(index_q, index_k[:, :blocks], weights, sees), mass, sees), lse
