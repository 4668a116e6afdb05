"""What this device can do at best, measured: the other cases are shown as shares of these."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._cli.bench.case import Builder, Case, Contender
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.inputs import normal


def copy(mebibytes: int) -> Case:
    x = normal(jnp.float32, mebibytes, 256, 1024).on_device(seed=0)

    # A donated buffer is not allocated anew on each call, which on a CPU costs more than the copy.
    contenders = {
        "copy": Job(jnp.copy, [x], jnp.negative),
        "negate in place": Job(jnp.negative, [x], donate=True),
    }
    return Case(f"{mebibytes} MiB, read and written", contenders, lambda: -x, bytes=2 * x.nbytes)


def read(mebibytes: int) -> Case:
    """Each core has one stream of a sum to read, and a maximum or a product may be compiled better."""
    x = jnp.ones((mebibytes * 256, 1024), jnp.float32)
    ones = jnp.ones((x.shape[1], 2), x.dtype)
    contenders = {
        "sum": Job(lambda x: x.sum(1), [x]),
        "maximum": Job(lambda x: x.max(1) * x.shape[1], [x]),
        "product with two columns": Job(jnp.matmul, (x, ones), lambda y: y[:, 0]),
    }
    expected = jnp.full(len(x), x.shape[1], x.dtype)
    return Case(f"{mebibytes} MiB, only read", contenders, lambda: expected, bytes=x.nbytes, only_reads=True)


def matmul(size: int, dtype: DTypeLike) -> Case:
    a, b = (normal(dtype, size, size).on_device(seed) for seed in range(2))
    contenders: dict[str, Builder] = {
        "matmul": Job(jnp.matmul, (a, b), lambda out: out[:8]),
        "as 64 blocks": functools.partial(_by_blocks, a, b),
    }
    return Case(
        f"{size} x {size} x {size}, {jnp.dtype(dtype)}",
        expected=lambda: jnp.matmul(a[:8].astype(jnp.float32), b.astype(jnp.float32), precision="highest"),
        contenders=contenders,
        tolerance=1e-2,
        flops=2 * size**3,
    )


def _by_blocks(a: Array, b: Array) -> Contender:
    """The same products as a batch of blocks that fit a CPU's cache, where they can be 1.6 times as fast."""
    side = len(a) // 4
    a, b = (x.reshape(4, side, 4, side).swapaxes(1, 2) for x in (a, b))
    left, right = jnp.broadcast_arrays(a[:, :, None], b[None])  # Each is indexed by row, term and column.

    def first_rows(products: Array) -> Array:
        return jnp.concatenate(products[0, :, :, :8].astype(jnp.float32).sum(0), axis=1)

    return Job(jnp.matmul, (left, right), first_rows)()
