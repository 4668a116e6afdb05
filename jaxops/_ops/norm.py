"""RMSNorm fused with quantisation: a given or a per-row scale, with or without a residual.

The norm is that of Zhang and Sennrich, "Root Mean Square Layer Normalization" (arXiv:1910.07467).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.args.norm import NormArgs, NormResults, NormSpec
from jaxops._core.norm_steps import SMALLEST_SCALE
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._parallel.sharding import shard_of
from jaxops._xla import quant_rms_norm as xla
from jaxops.reference import _operators as reference

QUANT_RMS_NORM = Operator(
    "quant_rms_norm",
    spec=NormSpec,
    reference=reference.quant_rms_norm,
    xla=xla.quant_rms_norm,
    gpu=LazyKernel("norm:quant_rms_norm", config="Config"),
    tpu=LazyKernel("norm:quant_rms_norm", config="Config"),
)


@refuses_symbolic_sizes
def quant_rms_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None,
    scale: ArrayLike,
    offset: ArrayLike | None,
    *,
    eps: ArrayLike = 1e-5,
    dtype: DTypeLike = jnp.int8,
    implementation: Implementation | None = None,
) -> Array:
    """Normalises the last axis in float32, and quantises the result.

        y = x / sqrt(mean(x², last axis) + eps) * gamma + beta
        out = clamp(round_half_even(y / scale + offset), -128, 127)

    Implementations may differ by one step where `y / scale + offset` is within float32's error of a tie. A
    row whose squares add up to more than float32 holds normalises as if `x` were 0. The values have no
    derivative: asking gives none for int8, and raises for fp8.

    Args:
        x: `[..., N]`, float32, bfloat16 or float16.
        gamma: `[N]` or `[1, N]`. Parameters keep their own precision, whatever the type of `x`.
        beta: Like `gamma`, or None.
        scale: One element, or `[N]`. It divides, so it must not be 0.
        offset: Like `scale`, or None. It may be an integer.
        eps: A scalar, at least 0. It may be traced.
        dtype: `jnp.int8`, in which NaN becomes 0; or `jnp.float8_e4m3fn`, which is not rounded to integers
            and saturates at ±448.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Examples:
        >>> jaxops.quant_rms_norm(jnp.array([7.0, -7.0]), jnp.ones(2), None, scale=0.01, offset=50).tolist()
        [127, -50]
    """
    return _run((x,), gamma, beta, (scale, offset), eps, dtype, implementation)[0]


@refuses_symbolic_sizes
def dynamic_quant_rms_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    eps: ArrayLike = 1e-5,
    dtype: DTypeLike = jnp.int8,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`quant_rms_norm` with `scale = max|y| / 127` (448 for fp8) for each row, and no offset.

    Returns the values and the scale, float32 `[..., 1]`, so that `y ≈ values * scale`. The scale is
    at least 2^-126, so a row of zeros divides safely, and NaN for a row that holds NaN or inf. It has the
    derivative of its formula.

    Examples:
        >>> values, scale = jaxops.dynamic_quant_rms_norm(jnp.array([4.0, -1.0]), jnp.ones(2))
        >>> values.tolist(), scale.shape
        ([127, -32], (1,))
    """
    return _run((x,), gamma, beta, None, eps, dtype, implementation)[:2]


@refuses_symbolic_sizes
def add_quant_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None,
    scale: ArrayLike,
    offset: ArrayLike | None,
    *,
    eps: ArrayLike = 1e-5,
    dtype: DTypeLike = jnp.int8,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`quant_rms_norm` of `x + residual`, and that sum, in one pass.

    `residual` has the shape of `x`. The sum has their type, or float32 if their types differ, and is
    normalised as it is returned, after rounding to that type.
    """
    values, _, total = _run((x, residual), gamma, beta, (scale, offset), eps, dtype, implementation)
    return values, total


@refuses_symbolic_sizes
def add_dynamic_quant_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    eps: ArrayLike = 1e-5,
    dtype: DTypeLike = jnp.int8,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """`dynamic_quant_rms_norm` of `x + residual`, then that sum, as `add_quant_rms_norm` forms it."""
    return _run((x, residual), gamma, beta, None, eps, dtype, implementation)


def _run(
    terms: tuple[ArrayLike, ...],
    gamma: ArrayLike,
    beta: ArrayLike | None,
    scale_and_offset: tuple[ArrayLike, ArrayLike | None] | None,
    eps: ArrayLike,
    dtype: DTypeLike,
    implementation: Implementation | None,
) -> tuple[Any, Any, Any]:
    """The values, the rows' scales and the sum of `terms`, with None for what this form does not have."""
    x = checks.as_floats("x", terms[0])
    if x.ndim == 0:
        raise ValueError("x is a scalar; expected [..., N]")
    residual = checks.as_floats("residual", terms[1]) if len(terms) > 1 else None
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {residual.shape}; expected that of x, {x.shape}")
    gamma = _as_per_channel("gamma", gamma, x)
    beta = None if beta is None else _as_per_channel("beta", beta, x)
    scale, offset = scale_and_offset or (None, None)
    scale = None if scale_and_offset is None else _as_per_channel("scale", scale, x, or_one=True)
    offset = None if offset is None else _as_per_channel("offset", offset, x, or_one=True)
    eps, dtype = _as_eps(eps), _as_quantized_type(dtype)
    spec = NormSpec([shard_of(term) for term in (x, residual) if term is not None], dynamic=scale is None)
    plan = choose(QUANT_RMS_NORM, implementation, (x, residual), spec)
    return call(_normalize, plan, dtype, x, residual, gamma, beta, scale, offset, eps)


def _as_real(name: str, x: Any) -> Any:
    x = checks.as_array(name, x)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"{name} is {x.dtype}; expected real numbers")
    return x


def _as_per_channel(name: str, parameter: object, x: Array, *, or_one: bool = False) -> Any:
    parameter = _as_real(name, parameter)
    width = x.shape[-1]
    if parameter.shape not in ((width,), (1, width)) and not (or_one and parameter.size == 1):
        expected = f"{'one element, ' * or_one}[{width}] or [1, {width}]"
        raise ValueError(f"{name} has shape {parameter.shape} but x has {x.shape}; expected {expected}")
    return parameter


def _as_eps(eps: ArrayLike) -> Any:
    eps = _as_real("eps", eps)
    if eps.ndim:
        raise ValueError(f"eps has shape {eps.shape}; expected a scalar")
    if not isinstance(eps, jax.Array) and not eps >= 0:
        raise ValueError(f"eps is {eps}; expected at least 0")
    return eps


def _as_quantized_type(dtype: DTypeLike) -> np.dtype:
    for allowed in (np.dtype(jnp.int8), np.dtype(jnp.float8_e4m3fn)):
        try:
            if allowed == np.dtype(dtype):
                return allowed
        except TypeError:
            break
    raise TypeError(f"dtype is {dtype!r}; expected jnp.int8 or jnp.float8_e4m3fn")


def _with_moderate_scale(gamma: Array, beta: Array | None, scale: Array) -> tuple[Array, Array | None, Array]:
    """The same `y / scale`. The inverse of a huge scale would vanish, and `y` beside it would overflow."""
    shrink = jnp.where(jnp.abs(scale.astype(jnp.float32)) > 2.0**40, jnp.float32(2.0**-80), 1)
    return jax.tree.map(lambda parameter: parameter.astype(jnp.float32) * shrink, (gamma, beta, scale))


def _normalize(
    plan: Plan[NormArgs, NormResults],
    dtype: np.dtype,
    x: Array,
    residual: Array | None,
    gamma: Array,
    beta: Array | None,
    scale: Array | None,
    offset: Array | None,
    eps: Array,
) -> NormResults:
    eps = eps.astype(jnp.float32)
    if scale is None:  # With eps 0, a row of zeros would be 0 / 0, and its scale NaN.
        eps = jnp.maximum(eps, SMALLEST_SCALE)
    gamma, beta, scale, offset = jax.tree.map(jnp.ravel, (gamma, beta, scale, offset))
    if scale is not None:
        gamma, beta, scale = _with_moderate_scale(gamma, beta, scale)
    if not x.size or (plan.implementation == "xla" and xla.is_the_reference(plan.target)):
        plan = plan.as_reference
    return plan.run(NormArgs(x, residual, gamma, beta, scale, offset, eps, dtype))
