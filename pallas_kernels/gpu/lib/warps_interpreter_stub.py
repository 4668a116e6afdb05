"""Stands in for `warps` in the interpreter, where one block does the work of all."""

from jax import Array

from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref


def arrives_last(counters: Ref, index: Index, expected: Array) -> Array:
    arrived = counters[index] + 1
    counters[index] = arrived
    return arrived == expected
