"""Gather every page, then attend."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.reference.paged_cache import paged_cache_load


def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    lengths: Array,
    q_lengths: Array,
    *,
    logit_scale: Array,
    v_scale: Array,
    sinks: Array,
    causal: bool,
    window: int | None,
    soft_cap: float | None,
    tree_mask: Array | None = None,
    tree_depths: Array | None = None,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. The scales are `[G]`; a head with no sink has -inf in `sinks`.

    `tree_mask` alone says which of the step's rows a query sees. Among the keys before the step, a query's
    window is then that of the step's row `tree_depths[b, i]`.
    """
    batch, queries, heads, _ = q.shape
    groups = k_pages.shape[1]
    capacity = page_table.shape[1] * k_pages.shape[2]
    k, stored = paged_cache_load(k_pages, page_table, lengths, capacity)
    v, _ = paged_cache_load(v_pages, page_table, lengths, capacity)

    query = jnp.arange(queries)[None, :, None]
    key = jnp.arange(capacity)[None, None, :]
    step_start = (lengths - q_lengths)[:, None, None]
    position = step_start + (query if tree_depths is None else tree_depths[:, :, None])
    allowed = key <= position if causal else jnp.bool_(True)
    if window is not None:
        allowed &= key > position - window
    if tree_mask is not None:
        in_tree = jnp.take_along_axis(tree_mask, jnp.clip(key - step_start, 0, queries - 1), 2)
        allowed = jnp.where(key < step_start, allowed, in_tree)
    visible = allowed & stored[:, None, :] & (query < q_lengths[:, None, None])

    grouped = q.reshape(batch, queries, groups, heads // groups, -1).astype(jnp.float32)
    # Scaled after the product, a logit would be rounded for the maximum, but not in the FMA that follows.
    k = k.astype(jnp.float32) * logit_scale.reshape(1, 1, -1, 1)
    logits = jnp.einsum("btgrd,bsgd->btgrs", grouped, k).reshape(batch, queries, heads, capacity)
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    logits = jnp.where(visible[:, :, None], logits, -jnp.inf)

    lse = jnp.logaddexp(jax.nn.logsumexp(logits, -1), sinks[None, None])
    weights = jnp.where(visible[:, :, None], jnp.exp(logits - lse[..., None]), 0)
    v = jnp.where(visible.any(1)[:, :, None, None], v.astype(jnp.float32) * v_scale.reshape(1, 1, -1, 1), 0)
    out = jnp.einsum("btgrs,bsgd->btgrd", weights.reshape(*grouped.shape[:-1], capacity), v)
    out = jnp.where(visible.any(2)[:, :, None, None], out.reshape(batch, queries, heads, -1), 0)
    return out.astype(q.dtype), lse
