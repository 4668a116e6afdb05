"""The source operators under their own argument names, layouts and defaults.

Each is a thin wrapper over a native function, and also takes `implementation=`. What the source writes in
place is returned. Each docstring lists the other differences, and docs/porting.md has examples.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.jax_internals import checked
from jaxops._core.scaling import dequantize, is_fp8, quantize
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.cache.contiguous import kv_cache_shift
from jaxops._ops.cache.paged import paged_cache_load
from jaxops._ops.norm import quant_rms_norm
from jaxops._ops.sum import as_axes
from jaxops._ops.sum import sum as sum_axes
from jaxops._parallel.sharding import is_concrete, mesh_of
from jaxops.compat._indexer import npu_lightning_indexer, npu_lightning_indexer_grad
from jaxops.compat._servers import ragged_paged_attention

__all__ = [
    "cudnn_paged_cache_load",
    "graphcore_kv_cache",
    "npu_lightning_indexer",
    "npu_lightning_indexer_grad",
    "npu_quant_rms_norm",
    "ragged_paged_attention",
    "sum_dim",
]

_GRAPHCORE_FP8, _GRAPHCORE_SCALE = jnp.float8_e4m3fnuz, 2
_WRAPPED = f"the sum of inp does not fit in int32; {checks.ENABLE_64_BITS}, or pass dtype=jnp.int32 to wrap"


@refuses_symbolic_sizes
def npu_quant_rms_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None,
    scale: ArrayLike,
    offset: ArrayLike | None,
    eps: ArrayLike = 1e-5,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`jaxops.quant_rms_norm` to int8, as Ascend's operator takes it. `scale` divides; ties round to even."""
    return quant_rms_norm(x, gamma, beta, scale, offset, eps=eps, implementation=implementation)


@refuses_symbolic_sizes
def graphcore_kv_cache(
    cache: ArrayLike | None,
    step: ArrayLike,
    input: ArrayLike,
    *,
    max_len: int,
    step_len: int = 1,
    sequence_axis: int = 0,
    fp8: bool = False,
    debug_str: str = "kv_cache",
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Graphcore's `KVCache`, by `jaxops.kv_cache_shift`: a shift register with the newest block first.

    Every call moves the whole register, where `jaxops.kv_cache_update` writes only the new rows. Unlike this
    function, the source shifts at a negative step too, and with `fp8` its output is always float16.

    Args:
        cache: The state that the source hides: the one returned by the call before, or None to start.
        step: One integer. 0 clears the register before the write, and a negative step leaves it as it is.
        input: The block to push, with `step_len` entries along `sequence_axis`.
        max_len: The register's length along that axis.
        step_len: The block's length.
        sequence_axis: The axis that shifts. It may be any, with `fp8` too.
        fp8: Whether the state holds `input / 2` as `float8_e4m3fnuz`, which saturates `input` at ±480.
            There is then no derivative.
        debug_str: The name of the call's scope in a profile.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        The new state, and the register's contents in the type of `input`.
    """
    fp8 = checks.as_flag("fp8", fp8)
    block = checks.as_floats("input", input) if fp8 else checks.as_array("input", input)
    axis = checks.as_static_int("sequence_axis", sequence_axis)
    (axis,) = as_axes("sequence_axis", axis, "input", block.shape)
    if checks.as_static_int("step_len", step_len, 1) != block.shape[axis]:
        raise ValueError(
            f"step_len is {step_len} but input has shape {block.shape} and sequence_axis is {axis}"
        )
    shape = (
        *block.shape[:axis],
        checks.as_static_int("max_len", max_len, step_len),
        *block.shape[axis + 1 :],
    )
    state = jnp.zeros(shape, _GRAPHCORE_FP8 if fp8 else block.dtype) if cache is None else cache
    state = checks.as_array("cache", state)
    if state.shape != shape:
        raise ValueError(f"cache has shape {state.shape}; expected {shape}, from input and max_len")
    if state.dtype != _GRAPHCORE_FP8 if fp8 else is_fp8(state.dtype) and state.dtype != block.dtype:
        raise TypeError(f"cache is {state.dtype} but fp8 is {fp8}; only fp8=True keeps it as float8_e4m3fnuz")
    index = checks.as_indices("step", step)
    if index.size != 1:
        raise ValueError(f"step has shape {index.shape}; expected one integer")
    if not isinstance(debug_str, str):
        raise TypeError(f"debug_str is {debug_str!r}; expected a string")

    def shift(state: Any, block: Any) -> Array:
        return kv_cache_shift(state, block, index.reshape(()), axis=axis, implementation=implementation)

    with jax.named_scope(debug_str):
        if not fp8:
            state = shift(state, block)
            return state, state.astype(block.dtype)
        # No kernel loads this type, so it moves as bytes.
        stored = quantize(jnp.asarray(block), jnp.float32(_GRAPHCORE_SCALE), _GRAPHCORE_FP8)
        state = lax.bitcast_convert_type(shift(_as_bytes(state), _as_bytes(stored)), _GRAPHCORE_FP8)
        return state, dequantize(state, jnp.float32(_GRAPHCORE_SCALE), block.dtype)


@jax.custom_jvp
def _as_bytes(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint8)


@_as_bytes.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("graphcore_kv_cache cannot be differentiated with fp8=True")


def sum_dim(
    inp: ArrayLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`jaxops.sum` with the conventions of `torch.sum`, as FlagGems takes them.

    `dim=[]` reduces everything, as None does. Without a `dtype`, bool and all integers widen to int32, or to
    int64 in JAX's 64-bit mode. The source's sum is always int64, so one that int32 cannot hold raises; under
    `jit`, only `checkify` reports it. `dtype=jnp.int32` wraps instead. Outside 64-bit mode, `dtype=int64`
    raises unless the sum is known to fit in int32.

    FlagGems' C++ version departs from `torch.sum`: it keeps integer types, and ignores `dtype` in a full sum.
    This does neither.
    """
    x = checks.as_array("inp", inp)
    axes = as_axes("dim", dim, "inp", x.shape or (1,))  # A scalar answers to the axes 0 and -1.
    widens = dtype is None and not jnp.issubdtype(x.dtype, jnp.inexact)
    keep = checks.as_flag("keepdim", keepdim)
    axis = axes if axes and x.ndim else None
    total = sum_axes(x, axis, keepdims=keep, dtype=int if widens else dtype, implementation=implementation)
    if not widens or total.dtype != jnp.int32:
        return total
    total, fits = _check_not_wrapped(x, total, axis, keep)
    if is_concrete(fits) and not fits:
        raise ValueError(_WRAPPED)
    return total


@functools.partial(jax.jit, static_argnums=(2, 3))
def _check_not_wrapped(
    x: Array, total: Array, axis: tuple[int, ...] | None, keepdim: bool
) -> tuple[Array, Array]:
    """A sum that wrapped is off by a multiple of 2^32, which even a float32 sum shows."""
    with mesh_of(x):
        estimate = x.astype(jnp.float32).sum(axis, keepdims=keepdim)
        fits = (jnp.abs(estimate - total.astype(jnp.float32)) < 2.0**31).all()
        return checked(total, fits, _WRAPPED), fits


@refuses_symbolic_sizes
def cudnn_paged_cache_load(
    container: ArrayLike,
    seq_len: ArrayLike,
    page_table: ArrayLike,
    *,
    s_kv: int | None = None,
    transposed: bool = False,
    ragged_offset: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`jaxops.paged_cache_load`, as cuDNN's operation takes it. The result is zero past each length.

    It is also zero for a page id outside `[0, P)`. `s_kv` and `transposed` stand for the shape that cuDNN
    reads from its output tensor.

    Args:
        container: `[P, G, page_size, D]`.
        seq_len: `[B, 1, 1, 1]`.
        page_table: `[B, 1, n, 1]`. With `ragged_offset`, its entries in any shape.
        s_kv: The result's length, for which `n` must be `ceil(s_kv / page_size)`; by default
            `n * page_size`. A packed table has no `n`, so it requires `s_kv`.
        transposed: Whether the result is `[B, G, D, s_kv]` rather than `[B, G, s_kv, D]`.
        ragged_offset: `[B + 1, 1, 1, 1]` or `[B + 1]`: where each sequence's entries start in a packed
            table, and where the last end.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.
    """
    pages = checks.as_floats("container", checks.as_array("container", container), fp8=True)
    checks.check_rank("container", pages, "P, G, page_size, D")
    pages, _ = checks.as_pages("container", pages, None)
    lengths = checks.as_indices("seq_len", seq_len)
    table = checks.as_indices("page_table", page_table)
    if lengths.shape[1:] != (1, 1, 1):
        raise ValueError(f"seq_len has shape {lengths.shape}; expected [B, 1, 1, 1]")
    sequences = len(lengths)
    page_size = pages.shape[2]
    s_kv = None if s_kv is None else checks.as_static_int("s_kv", s_kv, 0)
    if ragged_offset is None:
        if table.ndim != 4 or table.shape != (sequences, 1, table.shape[2], 1):
            raise ValueError(
                f"page_table has shape {table.shape}; expected [{sequences}, 1, n, 1], like seq_len"
            )
        offsets = None
        table = table[:, 0, :, 0]
        if s_kv is not None and table.shape[1] != ceil_div(s_kv, page_size):
            needed = f"{ceil_div(s_kv, page_size)} pages of {page_size}"
            raise ValueError(f"s_kv is {s_kv}, which takes {needed}, but page_table has {table.shape[1]}")
    else:
        offsets = checks.as_indices("ragged_offset", ragged_offset)
        if offsets.shape not in ((sequences + 1,), (sequences + 1, 1, 1, 1)):
            raise ValueError(f"ragged_offset has shape {offsets.shape}; expected [{sequences + 1}, 1, 1, 1]")
        if s_kv is None:
            raise ValueError("s_kv is required with ragged_offset, because a packed table has no width")
        offsets, table = offsets.ravel(), table.ravel()
    return paged_cache_load(
        pages,
        table,
        lengths.ravel(),
        max_len=s_kv,
        layout="BGDS" if checks.as_flag("transposed", transposed) else "BGSD",
        table_offsets=offsets,
        implementation=implementation,
    )
