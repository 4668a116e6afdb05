"""Keeps sinks within the range in which every implementation's softmax can subtract and scale them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_LARGEST = 2.0**100


def finite_sinks(sinks: Array) -> Array:
    """Beside a sink this large every key's weight is 0 already. -inf stays, and stands for no sink."""
    return jnp.where(sinks > _LARGEST, _LARGEST, sinks)


def with_finite_sinks(attend: Callable[[Array], tuple[Array, Array]], sinks: Array) -> tuple[Array, Array]:
    """`attend(sinks)`, the output and the log-sum-exp, for `[H]` sinks of any size."""
    out, lse = attend(finite_sinks(sinks))
    sinks = lax.expand_dims(sinks, range(lse.ndim - 1))
    is_all = (sinks > _LARGEST) & ~jnp.isnan(lse)
    # A very negative sink overflows in base 2. That shows only in a row with no key.
    return out, jnp.where(is_all | ((lse == -jnp.inf) & (sinks > -jnp.inf)), sinks, lse)
