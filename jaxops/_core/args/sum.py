"""The arguments of `sum`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import ResultAxes, RowsRecord, anonymous, axes, static


class SumSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it."""

    x: jax.ShapeDtypeStruct
    """One device's part."""
    summed: tuple[int, ...]
    dtype: jnp.dtype


class SumArgs(RowsRecord):
    x: Array = axes(lambda self: "B" + anonymous(self.x.ndim))
    summed_from_end: tuple[int, ...] = static()
    """The summed axes as negative numbers, which stay right when `vmap` adds a leading axis."""
    dtype: jnp.dtype = static()

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(self.x.ndim + axis for axis in self.summed_from_end)

    @property
    def result_axes(self) -> ResultAxes:
        return "B" + "".join(x for axis, x in enumerate(anonymous(self.x.ndim)) if axis not in self.summed)
