"""The arguments of `top_k`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import ResultAxes, RowsRecord, anonymous, axes, static


class Selection(NamedTuple):
    k: int
    sorted: bool
    """Whether the best comes first. Otherwise the indices ascend."""


class TopKSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it."""

    dtype: jnp.dtype
    width: int
    selection: Selection


def _rows(args: "TopKArgs") -> str:
    return "B" + anonymous(args.x.ndim - 1)


class TopKArgs(RowsRecord):
    x: Array = axes(_rows)
    """`[..., N]`, and not empty. An implementation gets it as `[rows, N]`."""
    selection: Selection = static()

    @property
    def result_axes(self) -> ResultAxes:
        return _rows(self), _rows(self)
