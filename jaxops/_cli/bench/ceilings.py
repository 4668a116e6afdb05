"""What this device can do at best, measured: the other cases are shown as shares of these."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._cli.bench.case import Case, Contender, jitted
from jaxops._cli.cases.inputs import normal


def copy(mebibytes: int) -> Case:
    x = normal(jnp.float32, mebibytes, 256, 1024).on_device(seed=0)

    # A donated buffer is not allocated anew on each call, which on a CPU costs more than the copy.
    contenders = {
        "copy": functools.partial(jitted, jnp.copy, x, as_result=jnp.negative),
        "negate in place": functools.partial(jitted, jnp.negative, x, donate=True),
    }
    return Case(f"{mebibytes} MiB, read and written", lambda: -x, contenders, bytes=2 * x.nbytes)


def read(mebibytes: int) -> Case:
    """Each core has one stream of a sum to read, and a maximum or a product may be compiled better."""
    x = jnp.ones((mebibytes * 256, 1024), jnp.float32)
    ones = jnp.ones((x.shape[1], 2), x.dtype)
    contenders = {
        "sum": functools.partial(jitted, lambda x: x.sum(1), x),
        "maximum": functools.partial(jitted, lambda x: x.max(1) * x.shape[1], x),
        "product with two columns": functools.partial(
            jitted, jnp.matmul, x, ones, as_result=lambda y: y[:, 0]
        ),
    }
    expected = jnp.full(len(x), x.shape[1], x.dtype)
    return Case(f"{mebibytes} MiB, only read", lambda: expected, contenders, bytes=x.nbytes, only_reads=True)


def matmul(size: int, dtype: DTypeLike) -> Case:
    a, b = (normal(dtype, size, size).on_device(seed) for seed in range(2))
    contenders = {
        "matmul": functools.partial(jitted, jnp.matmul, a, b, as_result=lambda out: out[:8]),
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

    return jitted(jnp.matmul, left, right, as_result=first_rows)
