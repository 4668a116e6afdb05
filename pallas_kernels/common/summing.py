"""What the two kernels of `sum` share: the types that they add in, and the axes that they see."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

LONGEST_AXIS = 2**31 - 2**20  # Indices are 32-bit, and a last tile may end past its axis.


class Axis(NamedTuple):
    size: int
    summed: bool


def accumulator(dtype: DTypeLike) -> DTypeLike:
    """Returns the 32-bit type in which values of `dtype` are added.

    Integers wrap around, so the low bits of a sum in int32 are those of a sum in any narrower type.
    """
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def streamed_type(stored: DTypeLike, dtype: DTypeLike) -> DTypeLike:
    """Returns the type in which a kernel reads its input. If that is not `stored`, XLA casts it first.

    Mosaic cannot load bool, and rounds floats to integers otherwise than XLA where they do not fit.
    """
    if stored == jnp.bool_:
        return jnp.int8
    floats = ("float32", "bfloat16", "float16")
    if jnp.issubdtype(stored, jnp.integer):
        in_flight = jnp.dtype(stored).name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")
        in_flight &= jnp.issubdtype(dtype, jnp.integer) or stored != jnp.uint32
    else:
        in_flight = jnp.dtype(stored).name in floats and jnp.dtype(dtype).name in floats
    return stored if in_flight else dtype


def type_refusal(dtype: DTypeLike) -> str | None:
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1:
        return f"the kernel does not round sums to {jnp.dtype(dtype)}"
    return None


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Drops axes of size 1, and merges neighbours that are both summed or both kept."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].summed == axis.summed:
            merged[-1] = Axis(merged[-1].size * axis.size, axis.summed)
        elif axis.size > 1:
            merged.append(axis)
    return merged
