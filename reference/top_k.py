"""The `k` best of each row, by a full sort."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.ranks import HIDDEN, NAN_RANK, rank, unrank

__all__ = ["HIDDEN", "NAN_RANK", "rank", "top_k", "unrank"]


def top_k(x: Array, k: int, sorted: bool, visible: Array | bool = True) -> tuple[Array, Array]:
    """`x` is `[..., N]`. The results are `[..., k]`, and `(-inf, -1)` where too few are `visible`."""
    size = x.shape[-1]
    padding = [(0, 0)] * (x.ndim - 1) + [(0, k)]
    ranks = jnp.pad(jnp.where(visible, rank(x), HIDDEN), padding, constant_values=HIDDEN)
    best = jnp.argsort(-ranks, stable=True)[..., :k].astype(jnp.int32)
    best = jnp.where(jnp.take_along_axis(ranks, best, -1) == HIDDEN, size, best)
    best = best if sorted else jnp.sort(best)
    values = jnp.take_along_axis(jnp.pad(x, padding, constant_values=-jnp.inf), best, -1)
    return values, jnp.where(best == size, -1, best)
