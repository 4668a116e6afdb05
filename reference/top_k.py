"""The `k` best of each row, by a full sort. Every implementation orders values by `rank`."""

import jax.numpy as jnp
from jax import Array, lax

_INFINITY = 0x7F800000
NAN_RANK = 0x7FC00000
HIDDEN = -NAN_RANK
"""The rank of what may not be selected. It is below that of -inf."""


def rank(x: Array) -> Array:
    """int32 that orders as `x` does, with -0 equal to +0 and every NaN above inf."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    return jnp.where(magnitude <= _INFINITY, jnp.where(bits < 0, -magnitude, magnitude), NAN_RANK)


def unrank(ranks: Array) -> Array:
    """A float32 of each rank. `HIDDEN` gives a negative NaN."""
    return lax.bitcast_convert_type(jnp.where(ranks < 0, -ranks | -(2**31), ranks), jnp.float32)


def top_k(x: Array, k: int, sorted: bool, visible: Array | bool = True) -> tuple[Array, Array]:
    """`x` is `[..., N]`. The results are `[..., k]`, and `(-inf, -1)` where too few are `visible`."""
    size, padding = x.shape[-1], [(0, 0)] * (x.ndim - 1) + [(0, k)]
    ranks = jnp.pad(jnp.where(visible, rank(x), HIDDEN), padding, constant_values=HIDDEN)
    best = jnp.argsort(-ranks, stable=True)[..., :k].astype(jnp.int32)
    best = jnp.where(jnp.take_along_axis(ranks, best, -1) == HIDDEN, size, best)
    best = best if sorted else jnp.sort(best)
    values = jnp.take_along_axis(jnp.pad(x, padding, constant_values=-jnp.inf), best, -1)
    return values, jnp.where(best == size, -1, best)
