"""The cases of the caches' operators, paged attention, the norm and `sum`."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.check.case import Case, Input, given, integers, normal, on_grid, page_table
from jaxops._core.sizes import ceil_div

BF16, F32, FP8 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn


def accuracy(dtype: DTypeLike) -> dict[str, Any]:
    """float32 is held to its own precision, which an accelerator has only when it is asked for."""
    return {"tolerance": 2e-4, "precision": "highest"} if dtype == F32 else {"tolerance": 3e-2}


def paged(
    lengths: tuple[int, ...], heads: int, page_size: int, dim: int, dtype: DTypeLike, draw: Any = normal
) -> tuple[Input, Input, Input]:
    """A pool, its table and the lengths."""
    each = ceil_div(max(lengths), page_size)
    pool = draw(dtype, len(lengths) * each, heads, page_size, dim)
    return pool, page_table(len(lengths), each), given(*lengths)


def attention(
    queries: int,
    lengths: tuple[int, ...],
    heads: tuple[int, int] = (8, 2),
    page_size: int = 64,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    stored: DTypeLike | None = None,
    **options: Any,
) -> Case:
    pool, *table = paged(lengths, heads[1], page_size, dim, stored or dtype)
    rows = (queries,) if "q_offsets" in options else (len(lengths), queries)
    fn = functools.partial(jaxops.paged_attention, return_lse=True, **options)
    return Case(fn, (normal(dtype, *rows, heads[0], dim), pool, pool, *table), **accuracy(dtype))


def load(lengths: tuple[int, ...], heads: int, page_size: int, dim: int, stored: Any, **options: Any) -> Case:
    fn = functools.partial(jaxops.paged_cache_load, **options)
    return Case(fn, paged(lengths, heads, page_size, dim, stored))


def store(sequences: int, rows: int, heads: int, page_size: int, dim: int, stored: DTypeLike) -> Case:
    pool, table, _ = paged((rows + page_size,) * sequences, heads, page_size, dim, stored)
    update, step = normal(BF16, sequences, rows, heads, dim), integers(0, page_size, sequences)
    return Case(jaxops.paged_cache_store, (pool, table, update, step))


def contiguous(operator: Callable[..., Array], shape: tuple[int, ...], rows: int, dtype: DTypeLike) -> Case:
    """One of two layers of `[B, length, ...]`."""

    def write(stack: Array, update: Array, step: Array, layer: Array) -> Array:
        return operator(stack, update, step, layer=layer)

    update, step = normal(dtype, shape[0], rows, *shape[2:]), integers(1, shape[1] - rows, shape[0])
    return Case(write, (normal(dtype, 2, *shape), update, step, integers(0, 2)))


def norm(rows: int, width: int, dtype: DTypeLike, result: DTypeLike, given_scale: bool = False) -> Case:
    x, parameter = normal(dtype, rows, width), normal(dtype, width)
    if given_scale:
        fn = functools.partial(jaxops.quant_rms_norm, scale=0.05, offset=3, dtype=result)
        return Case(fn, (x, parameter, parameter), 2e-2)
    # One fp8 value that rounds the other way moves by an eighth.
    dynamic = functools.partial(jaxops.add_dynamic_quant_rms_norm, dtype=result)
    return Case(dynamic, (x, x, parameter, parameter), 6e-2 if result == FP8 else 2e-2)


def total(shape: tuple[int, ...], axis: Any, dtype: DTypeLike) -> Case:
    x = integers(-99, 100, *shape) if dtype == jnp.int32 else on_grid(dtype, *shape)
    return Case(functools.partial(jaxops.sum, axis=axis), (x,))


_update = functools.partial(contiguous, jaxops.kv_cache_update)
_shift = functools.partial(contiguous, jaxops.kv_cache_shift)

CASES = {
    "paged_attention": {
        "plain": attention(1, (1000, 129)),
        "odd": attention(3, (83, 3, 41), (6, 2), 5, 20, F32, window=50, sinks=0.5),
        "fp8": attention(1, (2100, 1, 700), (9, 3), 16, 64, stored=FP8, k_scale=0.5, v_scale=2.0),
        "wide": attention(17, (700, 17), (4, 2), 128, 256, soft_cap=30.0),
        "packed": attention(300, (900, 1, 280), q_offsets=(0, 17, 18, 298)),
        "long-decode": attention(1, (40_000, 5, 3000)),
        "long-prefill": attention(2304, (2500,)),
    },
    "paged_cache_load": {
        "plain": load((256, 100), 8, 64, 128, BF16),
        "odd": load((83, 0, 41), 3, 5, 20, FP8, scale=2.0, layout="BGSD"),
        "long-transposed": load((5000, 77), 8, 16, 128, BF16, layout="BGDS"),
    },
    "paged_cache_store": {
        "plain": store(2, 1, 8, 64, 128, BF16),
        "odd": store(3, 83, 3, 5, 20, F32),
        "long-fp8": store(3, 3000, 8, 16, 128, FP8),
    },
    "kv_cache_update": {
        "plain": _update((2, 128, 8, 128), 1, BF16),
        "odd": _update((3, 83, 3, 33), 5, F32),
        "long": _update((2, 3000, 8, 128), 1100, BF16),
    },
    "kv_cache_shift": {
        "plain": _shift((2, 128, 8, 128), 1, BF16),
        "odd": _shift((3, 83, 3, 33), 5, F32),
        "long": _shift((2, 3000, 8, 128), 300, FP8),
    },
    "quant_rms_norm": {
        "plain": norm(64, 1024, BF16, jnp.int8),
        "odd": norm(15, 83, F32, jnp.int8),
        "wide-fp8": norm(70, 17_000, BF16, FP8),
        "long": norm(1100, 4096, BF16, jnp.int8, given_scale=True),
    },
    "sum": {
        "plain": total((256, 1024), 1, BF16),
        "odd": total((3, 5, 7, 9, 11), (0, 2, 4), jnp.int32),
        "long": total((3_000_017,), None, F32),
        "long-columns": total((10_003, 1000), 0, BF16),
    },
}
