"""Argument checks. `as_*` act on shapes and types, before tracing; `clamp_*` act on values, inside it."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.alignment import aligned
from jaxops._core.jax_internals import checked
from jaxops._core.pool import Pages, Pool
from jaxops._core.scaling import is_fp8
from jaxops._parallel.sharding import gathered

_INT32 = np.iinfo(np.int32)
_WIDE_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
ENABLE_64_BITS = "turn on JAX's 64-bit mode, with jax.enable_x64() or jax_enable_x64"


def as_array(name: str, x: object) -> Any:
    """A jax or NumPy array of a type that jax computes in."""
    if isinstance(x, jax.Array):
        return x
    array = as_given(name, x)
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrowed.dtype != array.dtype and (narrowed != array).any():
        raise ValueError(
            f"{name} has {array.dtype} values that do not fit in {narrowed.dtype}; {ENABLE_64_BITS}"
        )
    return narrowed


def as_given(name: str, x: Any) -> Any:
    """A jax or NumPy array of numbers, in a type that may be wider than jax computes in."""
    if isinstance(x, jax.Array):
        return x
    try:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
        array = jnp.asarray(x) if traced else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(x).__name__} that is not an array of numbers") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} is a {type(x).__name__}; expected an array of numbers")
    return array


def as_floats(name: str, x: Any, *, fp8: bool = False) -> Any:
    x = x if isinstance(x, Pool) and fp8 else as_array(name, x)
    if x.dtype not in _WIDE_FLOATS and not (fp8 and is_fp8(x.dtype)):
        raise TypeError(f"{name} is {x.dtype}; expected float32, bfloat16, float16{' or fp8' * fp8}")
    return x


def as_float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    try:
        return as_floats(name, np.zeros(0, dtype), fp8=True).dtype
    except TypeError:
        raise TypeError(f"{name} is {dtype!r}; expected float32, bfloat16, float16 or fp8") from None


def as_indices(name: str, x: Any) -> Any:
    """Integers of any type as int32. What does not fit saturates, so it stays out of range."""
    x = as_given(name, x)
    if x.dtype == jnp.int32 and not getattr(x, "weak_type", False):
        return x
    if not jnp.issubdtype(x.dtype, jnp.integer):
        if x.size:
            raise TypeError(f"{name} is {x.dtype}; expected integers")
    elif x.dtype.itemsize >= 4:
        x = x.clip(max(_INT32.min, np.iinfo(x.dtype).min), _INT32.max)
    return x.astype(jnp.int32)


def as_per_sequence(name: str, x: Any, sequences: int, source: str) -> Any:
    """One integer per sequence, or a scalar that stands for all. `source` says who set `sequences`."""
    x = as_indices(name, x)
    if x.shape not in ((), (sequences,)):
        raise ValueError(f"{name} has shape {x.shape} but {source}; expected one entry per sequence")
    return x


def as_offsets(name: str, x: Any) -> Any:
    x = as_indices(name, x)
    if x.ndim != 1 or x.size == 0:
        raise ValueError(f"{name} has shape {x.shape}; expected [B + 1], each sequence's start and the end")
    return x


def as_rows(
    name: str,
    x: Array,
    heads: str,
    counts_name: str,
    counts: object,
    q_offsets: object,
    sequences: int,
    source: str,
) -> tuple[Any, Any]:
    """The counts of a padded `x`, `[B, T, heads, D]`, and the offsets of a packed one; at most one is set."""
    if q_offsets is None:
        if x.ndim != 4:
            expected = f"[B, T, {heads}, D], or [tokens, {heads}, D] with q_offsets"
            raise ValueError(f"{name} has shape {x.shape}; expected {expected}")
        if len(x) != sequences:
            raise ValueError(f"{name} has {len(x)} sequences but {source}; both need one per sequence")
        return None if counts is None else as_per_sequence(counts_name, counts, sequences, source), None
    if counts is not None:
        raise ValueError(f"{counts_name} and q_offsets were both given; packed rows need only q_offsets")
    check_rank(f"{name}, with q_offsets,", x, f"tokens, {heads}, D")
    q_offsets = as_offsets("q_offsets", q_offsets)
    if len(q_offsets) != sequences + 1:
        raise ValueError(f"q_offsets has {len(q_offsets)} entries but {source}; expected {sequences + 1}")
    return None, q_offsets


def as_slots(name: str, x: Any, q: Array) -> Any:
    """A list of keys for each query of `q`, which is `[B, T, H, D]` or `[tokens, H, D]`."""
    x = as_indices(name, x)
    rows = q.shape[:-2]
    if x.shape[:-1] != rows:
        expected = f"[{'B, T' if len(rows) == 2 else 'tokens'}, K], here [{', '.join(map(str, rows))}, K]"
        raise ValueError(f"{name} has shape {x.shape} but q has {q.shape}; expected {expected}")
    return x


def as_per_head(name: str, x: Any, heads: int = 1, source: str = "") -> Any:
    """None, a scalar or `[heads]`, in float32. `source` is the argument that has those heads."""
    if x is None:
        return None
    x = as_given(name, x)
    if jnp.iscomplexobj(x) or x.shape not in ((), (1,), (heads,)):
        per_head = f" or [{heads}], one for each head of {source}" if source else ""
        raise ValueError(f"{name} is {x.dtype}{list(x.shape)}; expected a real scalar{per_head}")
    return x.astype(jnp.float32)


def as_static_int(name: str, x: Any, minimum: int | None = None) -> int:
    check_static(name, x)
    if isinstance(x, bool) or not hasattr(x, "__index__") or np.ndim(x) or np.asarray(x).dtype.kind == "f":
        raise TypeError(f"{name} is {x!r}; expected an integer")
    value = operator.index(x)
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} is {value}; expected at least {minimum}")
    return value


def as_flag(name: str, x: Any) -> bool:
    check_static(name, x)
    if np.ndim(x) or x not in (False, True):
        raise TypeError(f"{name} is {x!r}; expected True or False")
    return bool(x)


def check_static(name: str, x: object) -> None:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be static; close over it or use jit's static_argnames")


def check_rank(name: str, x: Pages, axes: str) -> None:
    """`axes` names them, such as `"B, T, G, D"`."""
    if x.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {x.shape}; expected [{axes}]")


def as_layer(layer: object, name: str, buffer: Pages) -> Any:
    """None, or an int32 scalar that indexes the leading axis of `buffer`."""
    if layer is None:
        if isinstance(buffer, Pool):
            raise ValueError(
                f"{name} is the storage of all {buffer.shape[0]} layers; pass layer= to pick one"
            )
        return None
    index = as_indices("layer", layer)
    if index.ndim:
        raise ValueError(f"layer has shape {index.shape}; expected a scalar")
    if not buffer.ndim or not buffer.shape[0]:
        raise ValueError(f"{name} has shape {buffer.shape}; with layer= it needs a leading axis of layers")
    if isinstance(layer, int) and not 0 <= layer < buffer.shape[0]:
        raise ValueError(f"layer is {layer} but {name} has {buffer.shape[0]} layers")
    return index


def as_pages(name: str, pages: Any, layer: object, int8: bool = False) -> tuple[Pages, Array | None]:
    """The pages and the layer to read. `int8` says whether plain pages may have that type too."""
    if not isinstance(pages, Pool):
        pages = as_array(name, pages)
        pages = pages if int8 and pages.dtype == jnp.int8 else as_floats(name, pages, fp8=True)
    if isinstance(pages, Pool):
        if pages.contiguous:
            raise TypeError(f"{name} belongs to a KVCache; expected pages, or the storage of a PagedKVCache")
    elif layer is None and pages.ndim == 5:
        raise ValueError(f"{name} has shape {pages.shape}; expected [P, G, page_size, D], or pass layer=")
    else:
        stacked = layer is not None
        check_rank(name + ", with layer=," * stacked, pages, "layers, " * stacked + "P, G, page_size, D")
    if pages.shape[-2] == 0:
        raise ValueError(f"{name} has shape {pages.shape}; a page must hold at least one token")
    return pages if isinstance(pages, Pool) else aligned(pages), as_layer(layer, name, pages)


def as_channels(name: str, v: object, dim: int) -> int | None:
    """`v` if it is a number of the keys' channels, and None if it is an array."""
    if not isinstance(v, int | np.integer) and not (isinstance(v, jax.Array | np.ndarray) and v.ndim == 0):
        return None
    channels = as_static_int(name, v, 1)
    if channels > dim:
        raise ValueError(f"{name} is {channels}, but the keys have only {dim} channels to take values from")
    return channels


def as_page_table(page_table: Any) -> tuple[Any, str]:
    """The table, and the phrase with which other errors cite its size."""
    page_table = as_indices("page_table", page_table)
    check_rank("page_table", page_table, "B, max_pages")
    return page_table, f"page_table has {len(page_table)} rows"


def clamp_counts(name: str, counts: Array, sequences: int, limit: int) -> Array:
    """`[sequences]` counts, each within `[0, limit]`."""
    counts = checked(counts, (counts >= 0) & (counts <= limit), f"{name} has an entry outside [0, {limit}]")
    return jnp.broadcast_to(jnp.clip(counts, 0, limit), (sequences,))


def clamp_offsets(name: str, offsets: Array, limit: int) -> tuple[Array, Array]:
    """Each sequence's start and count."""
    rising = clamp_rising(name, offsets, limit)
    return rising[:-1], jnp.diff(rising)


def clamp_rising(name: str, offsets: Array, limit: int) -> Array:
    """Offsets made to rise within `[0, limit]`."""
    offsets = gathered(offsets)
    rising = jax.lax.cummax(jnp.clip(offsets, 0, limit))
    return checked(rising, rising == offsets, f"{name} must not decrease, and must lie in [0, {limit}]")


def clamp_layer(layer: Array | None, layers: int) -> tuple[Array, Array]:
    """A layer that is safe to index with, and whether it is the one that was asked for."""
    if layer is None:
        return jnp.int32(0), jnp.bool_(True)
    exists = (layer >= 0) & (layer < layers)
    return jnp.clip(checked(layer, exists, f"layer is outside [0, {layers})"), 0, layers - 1), exists


def clamp_step(step: Array, counts: Array | int, capacity: int) -> Array:
    """A step within `[-1, capacity]`, to which a count can be added without overflow."""
    fits = (step == -1) | (counts == 0) | ((step >= 0) & (step <= capacity - counts))
    return jnp.clip(checked(step, fits, f"step puts rows outside the {capacity} positions"), -1, capacity)


def check_page_ids(page_table: Array, pages: int, page_size: int, start: Array | int, end: Array) -> Array:
    """Reports bad page ids among the entries that cover positions `[start, end)` of each sequence."""
    first = jnp.arange(page_table.shape[1], dtype=jnp.int32)[None] * page_size
    start = jnp.broadcast_to(start, end.shape)[:, None]
    end = end[:, None]
    used = (first + page_size > start) & (first < end) & (start < end)
    ok = ~used | ((page_table >= -1) & (page_table < pages))
    return checked(page_table, ok, f"page_table has a page id outside [0, {pages}) that is not -1")
