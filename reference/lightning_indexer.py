"""`I[b, t, s] = Σ_h weights[b, t, h] * relu(q[b, t, h] · k[b, s])`, its best keys, and their gradient."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.reference.top_k import top_k as select


def index_scores(q: Array, k: Array, weights: Array, visible: Array) -> Array:
    """`[B, T, S]`, like `visible`. A query or key that is in no visible pair counts as 0."""
    live_queries = visible.any(2)[..., None]
    live_keys = visible.any(1)[..., None]
    q = jnp.where(live_queries[..., None], q.astype(jnp.float32), 0)
    weights = jnp.where(live_queries, weights.astype(jnp.float32), 0)
    k = jnp.where(live_keys, k.astype(jnp.float32), 0)
    return (weights[..., None] * jax.nn.relu(jnp.einsum("bthd,bsd->bths", q, k))).sum(2)


def lightning_indexer(
    q: Array, k: Array, weights: Array, visible: Array, k_scale: Array | None, top_k: int, sorted: bool
) -> tuple[Array, Array]:
    scores = index_scores(q, k, weights, visible)
    if k_scale is not None:
        scores *= jnp.where(visible, k_scale[:, None], 0)
    return select(scores, top_k, sorted, visible)


def lightning_indexer_grad(
    q: Array, k: Array, weights: Array, indices: Array, dy: Array, q_lengths: Array, k_lengths: Array
) -> tuple[Array, Array, Array]:
    batch, queries = q.shape[:2]
    filled = (indices >= 0) & (indices < k_lengths[:, None, None])
    filled &= jnp.arange(queries, dtype=jnp.int32)[None, :, None] < q_lengths[:, None, None]
    place = (jnp.arange(batch)[:, None, None], jnp.where(filled, indices, 0))
    q, k, weights, dy = (x.astype(jnp.float32) for x in (q, k, weights, dy))

    keys = jnp.where(filled[..., None], k[place], 0)
    z = jnp.einsum("bthd,btjd->btjh", q, keys)
    dweights = jnp.where(filled[..., None], dy[..., None] * jax.nn.relu(z), 0).sum(2)
    g = jnp.where(filled[..., None] & (z > 0), dy[..., None] * weights[:, :, None], 0)
    dq = jnp.einsum("btjh,btjd->bthd", g, keys)
    dk = jnp.zeros_like(k).at[place].add(jnp.where(filled[..., None], jnp.einsum("btjh,bthd->btjd", g, q), 0))
    return dq, dk, dweights
