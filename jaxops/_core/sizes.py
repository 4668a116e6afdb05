"""Arithmetic on static sizes."""

from collections.abc import Mapping
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

IntOrArray = TypeVar("IntOrArray", int, Array)


def ceil_div(n: IntOrArray, divisor: int) -> IntOrArray:
    return (n + (divisor - 1)) // divisor


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def ceil_pow2(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def largest_divisor(n: int, at_most: int) -> int:
    return next(d for d in range(max(min(n, at_most), 1), 0, -1) if n % d == 0)


def pad_to(x: Array, sizes: Mapping[int, int], value: float = 0) -> Array:
    """Pads the end of each axis in `sizes` up to the size given for it."""
    widths = [(0, 0, 0)] * x.ndim
    for axis, size in sizes.items():
        widths[axis] = (0, size - x.shape[axis], 0)
    if not any(after for _, after, _ in widths):
        return x
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)
