"""`I[b, t, g, j] = max of q[b, t, g] · k[b, s]` over the visible `s` of block `j`, and the best blocks."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.sizes import pad_to, round_up
from jaxops.reference.top_k import top_k as select


def block_scores(
    q: Array, k: Array, visible: Array, k_scale: Array | None, block_size: int
) -> tuple[Array, Array]:
    """Each block's score, `[B, T, G, blocks]`, and the first key that has it, or -1 if none is visible."""
    q = jnp.where(visible.any(2)[..., None, None], q.astype(jnp.float32), 0)
    k = jnp.where(visible.any(1)[..., None], k.astype(jnp.float32), 0)
    products = jnp.einsum("btgd,bsd->btgs", q, k)
    if k_scale is not None:
        products *= jnp.where(visible, k_scale[:, None], 0)[:, :, None]
    ranks = jnp.where(visible[:, :, None], rank(products), HIDDEN)
    ranks = pad_to(ranks, {3: round_up(k.shape[1], block_size)}, HIDDEN).reshape(*q.shape[:3], -1, block_size)
    first_keys = jnp.arange(ranks.shape[3], dtype=jnp.int32)[None, None, None] * block_size
    best = first_keys + ranks.argmax(4).astype(jnp.int32)
    return jnp.take_along_axis(products, best, 3), jnp.where(ranks.max(4) > HIDDEN, best, -1)


def block_indexer(
    q: Array, k: Array, visible: Array, k_scale: Array | None, block_size: int, top_k: int, sorted: bool
) -> tuple[Array, Array]:
    scores, best = block_scores(q, k, visible, k_scale, block_size)
    return select(scores, top_k, sorted, best >= 0)
