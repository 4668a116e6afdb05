"""The cases of the quantised norm and of `sum`, each with its plain baseline."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench.case import Case, jitted, normal, ours, reference

K = 1024


def cases(platform: str) -> dict[str, Callable[[], Case]]:
    """A CPU's inputs have 32 MiB, and an accelerator's at least 256 MiB."""
    rows, side = (4 * K, 4 * K) if platform == "cpu" else (32 * K, 16 * K)
    found: dict[str, Callable[[], Case]] = {
        "norm/4096": functools.partial(norm, rows, 4 * K),
        "norm/add-dynamic-4096": functools.partial(norm, rows, 4 * K, dynamic=True, residual=True),
        "norm/dynamic-fp8-7168": functools.partial(
            norm, rows * 5 // 8, 7 * K, jnp.float8_e4m3fn, dynamic=True
        ),
        "sum/whole": functools.partial(total, (side, side), None),
        "sum/short-rows": functools.partial(total, (side * side // 128, 128), (1,)),
        "sum/outer": functools.partial(total, (side, side), (0,)),
    }
    if platform != "cpu":
        found |= {
            "norm/32768": functools.partial(norm, 4 * K, 32 * K),
            "norm/one-row": functools.partial(norm, 1, 4 * K, dynamic=True),
            "sum/long-rows": functools.partial(total, (8, side * side // 8), (1,)),
            "sum/several": functools.partial(total, (64, 64, 64, K), (0, 2)),
        }
    return found


def norm(
    rows: int, width: int, dtype: DTypeLike = jnp.int8, dynamic: bool = False, residual: bool = False
) -> Case:
    largest = 127 if dtype == jnp.int8 else 448

    def baseline(terms: list[Array], gamma: Array, beta: Array, *given: Array) -> tuple[Array, ...]:
        x = functools.reduce(jnp.add, terms)
        wide, gamma, beta = (a.astype(jnp.float32) for a in (x, gamma, beta))
        y = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5) * gamma + beta
        scale, offset = given or (jnp.abs(y).max(-1, keepdims=True) / largest, 0)
        y = y / scale + offset
        y = jnp.clip(jnp.round(y), -128, 127) if dtype == jnp.int8 else jnp.clip(y, -448, 448)
        return y.astype(dtype), *[scale] * dynamic, *[x] * residual

    def fn(terms: list[Array], *parameters: Array) -> Any:
        name = f"{'add_' * residual}{'dynamic_' * dynamic}quant_rms_norm"
        results = getattr(jaxops, name)(*terms, *parameters, dtype=dtype)
        return results if dynamic or residual else (results,)

    def real(results: tuple[Array, ...]) -> Array:
        """Every result shows in this one."""
        values = results[0].astype(jnp.float32) * (results[1] if dynamic else 1)
        return values + results[-1].astype(jnp.float32) if residual else values

    terms = [normal((rows, width), jnp.bfloat16) for _ in range(1 + residual)]
    given = () if dynamic else (jnp.float32(0.05), jnp.float32(3))
    args = (terms, normal((1, width), jnp.bfloat16), normal((1, width), jnp.bfloat16), *given)
    form = f"{'its own' if dynamic else 'a given'} scale{' and a residual' * residual}"
    return Case(
        f"{rows} x {width}, bfloat16 to {jnp.dtype(dtype)}, with {form}",
        expected=lambda: real(reference(fn, *args)()),
        contenders=ours(fn, *args, as_result=real) | {"jnp": lambda: jitted(baseline, *args, as_result=real)},
        tolerance=1e-2,
        bytes=rows * width * (3 + 4 * residual) + 4 * rows * dynamic,
    )


def total(shape: tuple[int, ...], axis: tuple[int, ...] | None) -> Case:
    x = normal(shape, jnp.bfloat16)
    fn, baseline = (functools.partial(add_up, axis=axis) for add_up in (jaxops.sum, jnp.sum))
    axes = "all axes" if axis is None else f"axes {list(axis)}"
    results = math.prod(n for a, n in enumerate(shape) if axis is not None and a not in axis)
    return Case(
        f"{' x '.join(map(str, shape))} over {axes}, bfloat16",
        expected=reference(fn, x),
        contenders=ours(fn, x) | {"jnp": functools.partial(jitted, baseline, x)},
        tolerance=1e-2,
        bytes=x.nbytes + 2 * results,
    )
