"""Gather every page, then attend."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.reference.paged_cache import paged_cache_load
from jaxops.reference.sparse_attention import capped


def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    lengths: Array,
    visible: Array,
    *,
    logit_scale: Array,
    v_scale: Array,
    sinks: Array,
    soft_cap: float | None,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `visible` is `[B, T, positions]`.

    The scales are `[G]`; a head with no sink has -inf in `sinks`.
    """
    batch, queries, heads, _ = q.shape
    groups = k_pages.shape[1]
    capacity = visible.shape[2]
    k, stored = paged_cache_load(k_pages, page_table, lengths, capacity)
    v, _ = paged_cache_load(v_pages, page_table, lengths, capacity)
    visible &= stored[:, None, :]

    grouped = q.reshape(batch, queries, groups, heads // groups, -1).astype(jnp.float32)
    # Scaled after the product, a logit would be rounded for the maximum, but not in the FMA that follows.
    k = k.astype(jnp.float32) * logit_scale.reshape(1, 1, -1, 1)
    logits = jnp.einsum("btgrd,bsgd->btgrs", grouped, k).reshape(batch, queries, heads, capacity)
    logits = jnp.where(visible[:, :, None], capped(logits, soft_cap), -jnp.inf)

    lse = jnp.logaddexp(jax.nn.logsumexp(logits, -1), sinks[None, None])
    weights = jnp.where(visible[:, :, None], jnp.exp(logits - lse[..., None]), 0)
    v = jnp.where(visible.any(1)[:, :, None, None], v.astype(jnp.float32) * v_scale.reshape(1, 1, -1, 1), 0)
    out = jnp.einsum("btgrs,bsgd->btgrd", weights.reshape(*grouped.shape[:-1], capacity), v)
    out = jnp.where(visible.any(2)[:, :, None, None], out.reshape(batch, queries, heads, -1), 0)
    return out.astype(q.dtype), lse
