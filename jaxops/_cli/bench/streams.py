"""The benchmarks of the quantised norm and of `sum`."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._cli.bench.case import Case
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.call import Call


def norm(call: Call) -> Case:
    rows, width = call.shape("x")
    dtype = call.arguments["dtype"]
    dynamic = "scale" not in call.arguments
    residual = "residual" in call.arguments
    largest = 127 if dtype == jnp.int8 else 448

    def baseline(*args: Array) -> tuple[Array, ...]:
        x = args[0] + args[1] if residual else args[0]
        gamma, beta, *given = args[1 + residual :]
        wide, gamma, beta = (a.astype(jnp.float32) for a in (x, gamma[None], beta[None]))
        y = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5) * gamma + beta
        scale, offset = given or (jnp.abs(y).max(-1, keepdims=True) / largest, 0)
        y = y / scale + offset
        y = jnp.clip(jnp.round(y), -128, 127) if dtype == jnp.int8 else jnp.clip(y, -448, 448)
        return y.astype(dtype), *[scale] * dynamic, *[x] * residual

    def real(returned: Array | tuple[Array, ...]) -> Array:
        """Every result shows in this one."""
        results = jax.tree.leaves(returned)
        values = results[0].astype(jnp.float32) * (results[1] if dynamic else 1)
        return values + results[-1].astype(jnp.float32) if residual else values

    job = Job(call, call.on_device(), real)
    form = f"{'its own' if dynamic else 'a given'} scale{' and a residual' * residual}"
    return Case(
        f"{rows} x {width}, {call.dtype('x')} to {jnp.dtype(dtype)}, with {form}",
        job.ours() | {"jnp": job.by(baseline)},
        job.expected,
        tolerance=1e-2,
        bytes=rows * width * (3 + 4 * residual) + 4 * rows * dynamic,
    )


def total(call: Call) -> Case:
    (x,) = call.on_device()
    job, axis = Job(call, [x]), call.arguments["axis"]
    axes = "all axes" if axis is None else f"axes {list(axis)}"
    results = math.prod(n for a, n in enumerate(x.shape) if axis is not None and a not in axis)
    return Case(
        f"{' x '.join(map(str, x.shape))} over {axes}, {x.dtype}",
        job.ours() | {"jnp": job.by(functools.partial(jnp.sum, axis=axis))},
        job.expected,
        tolerance=1e-2,
        bytes=x.nbytes + 2 * results,
    )
