"""The order in which every implementation of top-k ranks floats."""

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
