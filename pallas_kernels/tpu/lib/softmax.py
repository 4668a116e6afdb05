"""The online softmax of FlashAttention (arXiv:2205.14135), for every TPU kernel that attends.

A kernel keeps each row's running maximum and denominator where it likes, in vector memory or in a loop's
carry, and stores what these steps return.
"""

import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops.pallas_kernels.common.softmax import FLOOR
from jaxops.pallas_kernels.tpu.lib.launch import Ref


class Update(NamedTuple):
    """What one block of keys does to the softmax."""

    running_max: Array
    rescale: Array
    """The factor by which the sums over earlier blocks shrink."""
    weights: list[Array]


class Softmax(NamedTuple):
    """Each row's state, with one column or with 128 that are alike."""

    running_max: Ref
    denominator: Ref
    at: int | EllipsisType = ...
    """The place of these rows in both."""

    @staticmethod
    def start(sinks: Array) -> tuple[Array, Array]:
        """Returns the first maximum and denominator. A sink is a logit with no value, and -inf is none."""
        running_max = jnp.maximum(sinks, FLOOR)
        return running_max, jnp.exp(sinks - running_max)

    def add(self, *logits: Array) -> Update:
        """Takes a block's logits, in one or more arrays of the same shape."""
        running_max = jnp.maximum(self.running_max[self.at], _largest(logits))
        rescale = jnp.exp(self.running_max[self.at] - running_max)
        weights = [jnp.exp(x - across(running_max, x.shape[-1])) for x in logits]
        return Update(running_max, rescale, weights)

    def denominator_after(self, update: Update) -> Array:
        earlier = self.denominator[self.at] * update.rescale
        return earlier + functools.reduce(jnp.add, update.weights).sum(-1, keepdims=True)

    @property
    def lse(self) -> Array:
        return self.running_max[self.at] + jnp.log(self.denominator[self.at])


def _largest(logits: Sequence[Array]) -> Array:
    return functools.reduce(jnp.maximum, logits).max(-1, keepdims=True)


def across(per_row: Array, columns: int) -> Array:
    """Makes a row's value broadcast to `columns`. If it fills all 128 lanes, no data moves between lanes."""
    if per_row.shape[-1] == 1:
        return per_row
    return jnp.concatenate([per_row] * pl.cdiv(columns, per_row.shape[-1]), 1)[:, :columns]
