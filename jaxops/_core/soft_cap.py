"""The soft cap of Gemma 2 (arXiv:2408.00118), which keeps logits within `(-cap, cap)`.

Every back end but the C++ uses these. For logits in base 2, pass the scale and the cap both in base 2.
"""

import jax.numpy as jnp
from jax import Array


def scaled_logits(products: Array, scale: Array, cap: float | None) -> Array:
    """`scale * products`, or with a cap `cap * tanh(scale * products / cap)`."""
    return products * scale if cap is None else cap * jnp.tanh(products * (scale * (1 / cap)))


def slope(logits: Array, cap: float) -> Array:
    """The cap's derivative, from the capped logits. It is 0 where a mask has made them -inf."""
    tanh = logits * (1 / cap)
    return jnp.maximum(1 - tanh * tanh, 0.0)


def through_cap(dlogits: Array, logits: Array, cap: float | None) -> Array:
    """Turns the gradient of the capped logits into that of the logits before the cap."""
    return dlogits if cap is None else dlogits * slope(logits, cap)
