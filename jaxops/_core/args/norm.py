"""The arguments of the quantised RMSNorm, in all four of its forms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import ResultAxes, RowsRecord, anonymous, axes, static

NormResults = tuple[Array, Array | None, Array | None]
"""The values; each row's scale, if none is given; and the sum with the residual, if there is one."""


class NormSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it."""

    terms: list[jax.ShapeDtypeStruct]
    """One device's part of `x`, and of the residual if there is one."""
    dynamic: bool
    """Whether each row finds its own scale."""


def _rows(args: "NormArgs") -> str:
    return "B" + anonymous(args.x.ndim - 1)


class NormArgs(RowsRecord):
    """Each parameter is `[N]` or `[1]`."""

    x: Array = axes(_rows)
    residual: Array | None = axes(_rows)
    gamma: Array = axes("*")
    beta: Array | None = axes("*")
    scale: Array | None = axes("*")
    """None if each row finds its own."""
    offset: Array | None = axes("*")
    eps: Array = axes("")
    dtype: jnp.dtype = static()

    @property
    def result_axes(self) -> ResultAxes:
        rows = _rows(self)
        return rows, rows if self.scale is None else None, None if self.residual is None else rows
