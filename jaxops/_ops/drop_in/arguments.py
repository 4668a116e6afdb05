"""Checks the arguments of `dot_product_attention`, and gives their arrays one batch axis."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._dispatch import checks
from jaxops._ops.indexer.key_range import key_range_from_segment_ids

Shape = tuple[int, ...]


def as_operands(query: object, key: object, value: object, dtype: DTypeLike | None) -> list[Array]:
    """`[*batch, length, heads, channels]` in one type, with at least one batch axis."""
    given = {"query": query, "key": key, "value": value}
    arrays = [checks.as_floats(name, x) for name, x in given.items()]
    if dtype is None:
        dtype = arrays[0].dtype if len({x.dtype for x in arrays}) == 1 else jnp.float32
    elif (dtype := checks.as_float_dtype("dtype", dtype)).itemsize == 1:
        raise TypeError(f"dtype is {dtype}; expected float32, bfloat16 or float16")

    q, k, v = (_with_rank(x.astype(dtype), 4) for x in arrays)
    shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in zip(given, arrays, strict=True))
    if (q.shape[:-3], q.shape[-1], v.shape[:-1]) != (k.shape[:-3], k.shape[-1], k.shape[:-1]):
        raise ValueError(f"{shapes}; expected [*batch, T, H, D], [*batch, S, G, D] and [*batch, S, G, Dv]")
    if 0 in (*q.shape[-2:], *v.shape[-2:]) or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{shapes}; expected heads of a size above 0, and query heads that the key heads divide"
        )
    return [q, k, v]


def flattened(x: Array, batch: Shape) -> Array:
    """Joins the leading axes, which broadcast to `batch`. If all are 1, so is the one that they become."""
    if len(batch) == 1:
        return x
    rest = x.shape[len(batch) :]
    if math.prod(x.shape[: len(batch)]) == 1:
        return x.reshape(1, *rest)
    return jnp.broadcast_to(x, (*batch, *rest)).reshape(math.prod(batch), *rest)


def as_pairs(name: str, given: object, logits: Shape) -> Array | None:
    """An array with an entry for each of the `logits`, which are `[*batch, H, T, S]`."""
    if given is None:
        return None
    x = checks.as_array(name, given)
    if jnp.iscomplexobj(x) or not _broadcasts(x.shape, logits):
        expected = f"real numbers that broadcast to [*batch, H, T, S], here {list(logits)}"
        raise ValueError(f"{name} is {x.dtype}{list(x.shape)}; expected {expected}")
    return flattened(_with_rank(x, len(logits)), logits[:-3])


def as_lengths(name: str, given: object, batch: Shape) -> Array | None:
    if given is None:
        return None
    lengths = checks.as_indices(name, given)
    if lengths.shape not in (batch, ()):
        raise ValueError(f"{name} has shape {lengths.shape}; expected one entry per sequence, {list(batch)}")
    return lengths.reshape(-1)


def as_documents(segment_ids: object, q: Array, k: Array) -> tuple[Array, Array] | None:
    """The start and the end of each query's document."""
    if segment_ids is None:
        return None
    ids = _with_rank(checks.as_given("segment_ids", segment_ids), q.ndim - 2)
    if not ids.shape == q.shape[:-2] == k.shape[:-2]:
        raise ValueError(
            f"segment_ids has shape {ids.shape}, query has {q.shape} and key has {k.shape}; "
            "expected [*batch, T], and as many keys as queries"
        )
    return key_range_from_segment_ids(ids.reshape(math.prod(q.shape[:-3]), q.shape[-3]))


def as_band(is_causal: object, window: object, length: int) -> tuple[int | None, int | None]:
    """How many keys before and after its own a query sees. Beyond `length`, more makes no difference."""
    is_causal = checks.as_flag("is_causal", is_causal)
    if window is None:
        return None, 0 if is_causal else None
    sides = window if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is {window!r}; expected an integer, or a pair (left, right)")
    before, after = (max(min(checks.as_static_int("local_window_size", x), length), -length) for x in sides)
    return before, min(after, 0) if is_causal else after


def as_dropout_rate(rate: object, deterministic: object) -> float:
    """0 if no weight is dropped."""
    checks.check_static("dropout_rate", rate)
    given = checks.as_given("dropout_rate", rate)
    if given.ndim or jnp.iscomplexobj(given) or not 0 <= given < 1:
        raise ValueError(f"dropout_rate is {rate!r}; expected a number from 0 up to, but not including, 1")
    return 0.0 if checks.as_flag("deterministic", deterministic) else float(given)


def kept_by_dropout(rng: object, rate: float, is_shared: object, logits: Shape) -> Array | None:
    """The draw is Flax's, so the same key drops the same weights."""
    shape = (1, 1, *logits[-2:]) if checks.as_flag("broadcast_dropout", is_shared) else logits
    if rng is None and not rate:
        return None
    if not isinstance(rng, jax.Array | np.ndarray) or not _is_random_key(rng.dtype):
        raise TypeError(
            f"dropout_rng is {rng!r}; expected a random key, or deterministic=True for no dropout"
        )
    return as_pairs("dropout_rng", jax.random.bernoulli(rng, 1 - rate, shape), logits) if rate else None


def matmul_precision(precision: object) -> contextlib.AbstractContextManager[object]:
    """Of a pair, the higher serves for both operands."""
    if precision is None:
        return contextlib.nullcontext()
    checks.check_static("precision", precision)
    try:
        levels = [lax.Precision(x) for x in (precision if isinstance(precision, tuple) else (precision,))]
        return jax.default_matmul_precision(max(levels, key=lambda x: x.value).name.lower())
    except (TypeError, ValueError):
        raise ValueError(
            f"precision is {precision!r}; expected a jax.lax.Precision, its name, or a pair"
        ) from None


def _is_random_key(dtype: DTypeLike) -> bool:
    return dtype == np.uint32 or jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _with_rank(x: Array, rank: int) -> Array:
    return x[(None,) * (rank - x.ndim)] if x.ndim < rank else x


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))
