"""The online softmax of FlashAttention (arXiv:2205.14135), over the 64 rows of a warpgroup."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.lib.tiles import broadcast_along

_COARSE = 2.0**26
_EXPONENT = 0x7F800000


def in_base_2(soft_cap: float | None) -> float | None:
    return None if soft_cap is None else soft_cap * LOG2_E


class Softmax(NamedTuple):
    """Each row's state, in `PER_ROW`. Logits are in base 2, which is what the hardware exponentiates."""

    running_max: Array
    denominator: Array

    @classmethod
    def start(cls, sinks: Array) -> "Softmax":
        """A sink is a natural logit with no value, so it is the initial state. -inf stands for none."""
        sinks = sinks * LOG2_E
        running_max = jnp.maximum(sinks, FLOOR)
        return cls(running_max, jnp.exp2(sinks - running_max))

    def add(self, logits: Array, scale: Array | None = None) -> tuple["Softmax", Array, Array]:
        """Returns the next state, the factor by which earlier sums shrink, and this tile's weights.

        A `scale` above 0, one for each row or for all, multiplies the logits within each exponent's FMA.
        """
        top = logits.max(axis=1)
        scaled_top = top if scale is None else top * scale
        offset = running_max = jnp.maximum(self.running_max, scaled_top)
        if scale is not None:
            # The FMA does not round its product, so the top's exponent is its rounding error and not 0. Where
            # that could overflow, logits are too coarse for the scale to matter, and a power of 2 is exact.
            coarse = (jnp.abs(scaled_top) > _COARSE) & (top > -jnp.inf)
            exact = lax.bitcast_convert_type(
                lax.bitcast_convert_type(scale, jnp.int32) & _EXPONENT, jnp.float32
            )
            behind = jnp.where(scaled_top < self.running_max, self.running_max - scaled_top, 0.0)
            offset = jnp.where(coarse, top * exact + behind, running_max)
            logits *= broadcast_along(jnp.where(coarse, exact, scale), logits.shape, 0)
        rescale = jnp.exp2(self.running_max - running_max)
        weights = jnp.exp2(logits - broadcast_along(offset, logits.shape, 0))
        return Softmax(running_max, self.denominator * rescale + weights.sum(axis=1)), rescale, weights

    def normalizer(self, scale: Array) -> Array:
        """Returns `scale` over the denominator, or 0 for a row that has seen nothing."""
        return jnp.where(self.denominator == 0, 0.0, scale / self.denominator)

    @property
    def lse(self) -> Array:
        """The natural log-sum-exp."""
        return self.running_max * (1 / LOG2_E) + jnp.log(self.denominator)
