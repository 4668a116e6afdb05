"""Runs the indexer's two losses forwards and backwards."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support.indexer_oracle import grid
from tests.support.oracle import F32, normal
from tests.support.sparse_oracle import operands


def selected(scores, *args, **options):
    loss, backward = jax.vjp(lambda scores: jaxops.indexer_kl_loss(scores, *args, **options), scores)
    return loss, *backward(jnp.ones_like(loss))


def dense(index_q, index_k, weights, q, k, dloss, **options):
    def warm_up(*indexer):
        return jaxops.indexer_warmup_loss(*indexer, q, k, **options)

    loss, backward = jax.vjp(warm_up, index_q, index_k, weights)
    return loss, *backward(dloss)


def warmup_operands(batch, queries, keys, indexer=(2, 32), heads=(4, 2), dim=32, dtype=F32):
    """The indexer's are on a grid, so that no product is near ReLU's kink without being on it."""
    rng, (q, k, _, _) = np.random.default_rng(7), operands(batch, queries, keys, 1, heads, (dim, 1), dtype)
    index_q, index_k = grid(rng, dtype, batch, queries, *indexer), grid(rng, dtype, batch, keys, indexer[1])
    weights = (normal(8, index_q.shape[:3]) / 8).astype(dtype)
    return index_q, index_k, weights, q, k, normal(9, (batch, queries))
