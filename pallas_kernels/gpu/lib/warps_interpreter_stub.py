"""Stands in for `warps` in the interpreter, where one block does the work of all."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout
from jaxops.pallas_kernels.gpu.lib.operands import Tile
from jaxops.pallas_kernels.gpu.lib.tiles import WARP_ROWS, WARPS, Index, Ref


def mma_by_warp(total: Array, a: Tile | Array, b: Tile) -> Array:
    left = (a.ref[...] if isinstance(a, Tile) else a).astype(jnp.float32).reshape(WARPS, WARP_ROWS, -1)
    right = b.ref[...].astype(jnp.float32).reshape(WARPS, -1, b.ref.shape[1])
    right = right.swapaxes(1, 2) if b.transposed else right[:, :, b.columns]
    return total + jnp.matmul(left, right, precision="highest").reshape(total.shape)


def over_warps(x: Array, layout: RegisterLayout, operation: Literal["max", "sum"], scratch: Ref) -> Array:
    by_warp = x.reshape(WARPS, WARP_ROWS, *x.shape[1:])
    return jnp.concatenate([by_warp.max(0) if operation == "max" else by_warp.sum(0)] * WARPS)


def arrives_last(counters: Ref, index: Index, expected: Array) -> Array:
    arrived = counters[index] + 1
    counters[index] = arrived
    return arrived == expected
