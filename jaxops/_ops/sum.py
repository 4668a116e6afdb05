"""`sum`: a reduction with a wide accumulator and a fixed order.

Higham, "The Accuracy of Floating Point Summation" (1993), gives the error of adding in blocks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.args.sum import SumArgs, SumSpec
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._parallel.sharding import is_concrete, shard_of
from jaxops.reference import _operators as reference

SUM = Operator(
    "sum",
    spec=SumSpec,
    reference=reference.sum,
    gpu=LazyKernel("sum:sum", config="Config"),
    tpu=LazyKernel("sum:sum", config="Config"),
)


class _Options(NamedTuple):
    axes: tuple[int, ...]
    keepdims: bool
    dtype: np.dtype


@refuses_symbolic_sizes
def sum(
    x: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Adds up `x` over some axes. Floats accumulate in at least float32, and integers wrap around.

    An empty sum is 0. The same input on the same device gives the same bits.

    Args:
        x: Floats, integers or bool, of any shape.
        axis: One axis, several in any order, or None for all. `()` reduces nothing.
        keepdims: Whether the summed axes stay in the result, with size 1.
        dtype: The result's type, to which `x` is cast first. By default that of `jnp.sum`: floats keep
            their type, and bool and small integers widen. Outside JAX's 64-bit mode a 64-bit type gives
            32 bits, and an integer sum that may not fit in them raises.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Examples:
        >>> jaxops.sum(jnp.full((2, 300), 100, jnp.int8), axis=1).tolist()
        [30000, 30000]
    """
    x = checks.as_array("x", x)
    axes = as_axes("axis", axis, "x", x.shape)
    options = _Options(axes, checks.as_flag("keepdims", keepdims), _result_type(x.dtype, dtype))
    asks_for_a_width = dtype is not None and dtype is not int
    if asks_for_a_width and options.dtype.kind in "iu" and options.dtype != np.dtype(dtype):
        _check_narrowed(x, axes, np.dtype(dtype), options.dtype)
    plan = choose(SUM, implementation, x, SumSpec(shard_of(x), axes, options.dtype))
    return call(_sum, plan, options, x)


def as_axes(name: str, axis: Any, array_name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Distinct axes of an array of this shape, counted from the front and in order."""
    if axis is None:
        return tuple(range(len(shape)))
    checks.check_static(name, axis)
    several = isinstance(axis, tuple | list | range) or np.ndim(axis) == 1
    given = [checks.as_static_int(name, a) for a in (axis if several else [axis])]
    if not all(-len(shape) <= a < len(shape) for a in given):
        raise ValueError(f"{name} is {axis} but {array_name} has only the {len(shape)} axes {shape}")
    axes = {a % len(shape) for a in given}
    if len(axes) < len(given):
        raise ValueError(f"{name} is {axis}, which names an axis of {array_name} twice")
    return tuple(sorted(axes))


def _result_type(stored: np.dtype, dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        if jnp.issubdtype(stored, jnp.inexact):
            return stored
        widest = np.uint64 if jnp.issubdtype(stored, jnp.unsignedinteger) else np.int64
        return np.dtype(jax.dtypes.canonicalize_dtype(widest))
    try:
        return checks.as_array("dtype", np.zeros(0, dtype)).dtype  # 64 bits only where they are enabled.
    except TypeError:
        raise TypeError(f"dtype is {dtype!r}; expected a type of numbers, such as jnp.float32") from None


def _check_narrowed(x: Array, axes: tuple[int, ...], asked: np.dtype, got: np.dtype) -> None:
    """Outside 64-bit mode, 32 bits stand in for 64 only where they are known to hold the sum."""
    if is_concrete(x):
        sums = np.asarray(x).astype(asked).sum(axes)
        fits = (sums == sums.astype(got)).all()
    else:
        terms = math.prod(x.shape[a] for a in axes)
        is_small = x.dtype == bool or (jnp.issubdtype(x.dtype, jnp.integer) and np.can_cast(x.dtype, got))
        fits = is_small and terms << (0 if x.dtype == bool else jnp.iinfo(x.dtype).bits) < 2**31
    if not fits:
        raise ValueError(
            f"dtype is {asked}, but the sum would be {got}, which may not hold it; {checks.ENABLE_64_BITS}"
        )


def _sum(plan: Plan[SumArgs, Array], options: _Options, x: Array) -> Array:
    args = SumArgs(x, tuple(axis - x.ndim for axis in options.axes), options.dtype)
    is_kernel = plan.implementation in ("gpu", "tpu")
    total = _run_kernel(plan, args) if is_kernel and x.size and options.axes else reference.sum(args)
    return jnp.expand_dims(total, options.axes) if options.keepdims else total


def _run_kernel(plan: Plan[SumArgs, Array], args: SumArgs) -> Array:
    dtype = args.dtype
    spans_devices = any(shard_of(args.x).shape[axis] < args.x.shape[axis] for axis in args.summed)
    if spans_devices and dtype in (jnp.bfloat16, jnp.float16):  # The devices' sums are added before rounding.
        args = args.replace(x=args.x.astype(dtype), dtype=np.dtype(jnp.float32))

    def add_up(shard: SumArgs) -> Array:
        is_trivial = all(shard.x.shape[axis] == 1 for axis in shard.summed)
        return reference.sum(shard) if is_trivial else plan.run_on_one_device(shard)

    return plan.run(args, add_up).astype(dtype)
