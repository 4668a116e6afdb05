"""The order in which XLA stores an array's axes on a TPU.

A kernel takes its operands row-major, so XLA copies any that it stores otherwise. Transposed into this
order first, an array reaches the kernel as it lies.
"""

import itertools

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.pool import TPU_LANES, TPU_SUBLANES
from jaxops._core.sizes import ceil_pow2, round_up


def stored_order(shape: tuple[int, ...], dtype: DTypeLike) -> list[int]:
    """Returns the axes, outermost first. The last two are the latest pair that tiles pad the least."""
    packed = max(4 // jnp.dtype(dtype).itemsize, 1)

    def padding(pair: tuple[int, int]) -> float:
        lanes, rows = (max(shape[axis], 1) for axis in pair)
        tile_rows = max(min(ceil_pow2(rows), TPU_SUBLANES), packed)
        return round_up(lanes, TPU_LANES) * round_up(rows, tile_rows) / (lanes * rows)

    axes = range(len(shape))
    minor = min(itertools.permutations(reversed(axes), 2), key=padding, default=())
    return [*(axis for axis in axes if axis not in minor), *reversed(minor)]
