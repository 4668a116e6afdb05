"""The online softmax of FlashAttention (arXiv:2205.14135), over the 64 rows of a warpgroup."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.lib.tiles import broadcast_along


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

    def add(self, logits: Array) -> tuple["Softmax", Array, Array]:
        """Returns the next state, the factor by which earlier sums shrink, and this tile's weights."""
        running_max = jnp.maximum(self.running_max, logits.max(axis=1))
        rescale = jnp.exp2(self.running_max - running_max)
        weights = jnp.exp2(logits - broadcast_along(running_max, logits.shape, 0))
        return Softmax(running_max, self.denominator * rescale + weights.sum(axis=1)), rescale, weights

    def normalizer(self, scale: Array) -> Array:
        """Returns `scale` over the denominator, or 0 for a row that has seen nothing."""
        return jnp.where(self.denominator == 0, 0.0, scale / self.denominator)

    @property
    def lse(self) -> Array:
        """The natural log-sum-exp."""
        return self.running_max * (1 / LOG2_E) + jnp.log(self.denominator)
