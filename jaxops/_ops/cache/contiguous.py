"""The contiguous KV cache: `kv_cache_update` and `kv_cache_shift`."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.cache import KVCacheArgs, KVCacheSpec
from jaxops._core.args.record import anonymous
from jaxops._core.jax_internals import checked
from jaxops._core.pool import Pages, Pool
from jaxops._core.scaling import cast, quantize
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.cache.operators import KV_CACHE_SHIFT, KV_CACHE_UPDATE
from jaxops._parallel.sharding import shard_of

Cache = TypeVar("Cache", Array, Pool)


class _Options(NamedTuple):
    axis: int
    head_axis: int | None = None


_Plan = Plan[KVCacheArgs, Array]


@refuses_symbolic_sizes
def kv_cache_update(
    cache: Cache,
    update: ArrayLike,
    step: ArrayLike,
    *,
    axis: int = 1,
    scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Cache:
    """Writes `update` at positions `step, step + 1, ...` along `axis`; in place if `cache` is donated.

    Rows that fall outside the buffer are dropped, and the rest land where they were asked to.

    Args:
        cache: Any array, such as `[B, max_len, G, D]`, or the storage of a `KVCache`.
        update: The shape of `cache`, except along `axis`. It is cast to the cache's type; fp8 saturates.
        step: A scalar, or `[B]` for one position per entry of axis 0. A negative step writes nothing.
        axis: The sequence axis, counted without the layer axis.
        scale: A scalar or `[G]`; `update / scale` is stored. `G` is the innermost axis that is neither
            the last nor `axis`.
        layer: Which entry of a leading layer axis of `cache` to write. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Examples:
        >>> jaxops.kv_cache_update(jnp.zeros((2, 3)), jnp.ones((2, 2)), step=[0, 2]).tolist()
        [[1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    buffer, rows, step, layer, axis = _check(cache, update, step, layer, axis)
    head_axis = max((a for a in range(rows.ndim - 1) if a != axis), default=None)
    scale = checks.as_per_head("scale", scale, 1 if head_axis is None else rows.shape[head_axis], "update")
    if scale is not None and not jnp.issubdtype(_real_dtype(buffer), jnp.floating):
        raise TypeError(f"scale was given but cache is {buffer.dtype}; a scale needs a floating-point cache")
    plan = choose(KV_CACHE_UPDATE, implementation, (buffer, rows), _spec(buffer, layer, axis))
    return call(_update, plan, _Options(axis, head_axis), buffer, rows, step, scale, layer)


@refuses_symbolic_sizes
def kv_cache_shift(
    cache: Cache,
    update: ArrayLike,
    step: ArrayLike,
    *,
    axis: int = 1,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Cache:
    """Pushes `update` into the front of a shift register along `axis`; the oldest rows fall off the end.

    With length 5 and blocks of 2: `[a,b,0,0,0]`, `[c,d,a,b,0]`, `[e,f,c,d,a]`. A `step` of 0 clears the
    register first, and a negative one leaves it as it is. Every call moves the whole register (one layer
    of a stack). The arguments are those of `kv_cache_update`.

    Examples:
        >>> jaxops.kv_cache_shift(jnp.array([[3.0, 2.0, 1.0]]), jnp.array([[4.0]]), step=3).tolist()
        [[4.0, 3.0, 2.0]]
    """
    buffer, rows, step, layer, axis = _check(cache, update, step, layer, axis)
    plan = choose(KV_CACHE_SHIFT, implementation, (buffer, rows), _spec(buffer, layer, axis))
    return call(_shift, plan, _Options(axis), buffer, rows, step, layer)


def _check(
    given: Pages, rows: ArrayLike, position: ArrayLike, index: ArrayLike | None, axis: int
) -> tuple[Pages, Array, Array, Array | None, int]:
    cache = given if isinstance(given, Pool) else checks.as_array("cache", given)
    if isinstance(cache, Pool) and not cache.contiguous:
        raise TypeError("cache belongs to a PagedKVCache; write pages with paged_cache_store")
    update = checks.as_array("update", rows)
    layer = checks.as_layer(index, "cache", cache)
    shape = cache.shape if layer is None else cache.shape[1:]

    axis = checks.as_static_int("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis} but cache has only the {len(shape)} axes {shape}")
    axis %= len(shape)
    if isinstance(cache, Pool) and axis != 1:
        raise ValueError(f"axis is {axis} but a KVCache's storage is [B, max_len, G, D]; expected 1")
    if update.ndim != len(shape) or any(update.shape[a] != n for a, n in enumerate(shape) if a != axis):
        source = "the cache's" if layer is None else "that of one layer of the cache"
        raise ValueError(f"update has shape {update.shape}; expected {source}, {shape}, but for axis {axis}")
    if jnp.issubdtype(update.dtype, jnp.inexact) and not jnp.issubdtype(_real_dtype(cache), jnp.inexact):
        raise TypeError(f"update is {update.dtype} but cache is {cache.dtype}; round it first, or use fp8")

    step = checks.as_per_sequence("step", position, shape[0], f"cache has {shape[0]} entries along axis 0")
    if step.ndim and axis == 0:
        raise ValueError(f"step has shape {step.shape}; with axis=0 there is no batch axis, so pass a scalar")
    return cache, update, step, layer, axis


def _real_dtype(cache: Pages) -> jnp.dtype:
    return cache.layout.real_dtype if isinstance(cache, Pool) else cache.dtype


def _spec(cache: Pages, layer: Array | None, axis: int) -> KVCacheSpec:
    shard, axis = (shard_of(cache.data), 2) if isinstance(cache, Pool) else (shard_of(cache), axis)
    return KVCacheSpec(jax.ShapeDtypeStruct(shard.shape[layer is not None :], shard.dtype), axis)


def _update(
    plan: _Plan,
    options: _Options,
    cache: Pages,
    update: Array,
    step: Array,
    scale: Array | None,
    layer: Array | None,
) -> Pages:
    if update.size == 0:
        return cache
    if scale is not None:
        scale = scale.reshape([-1 if a == options.head_axis else 1 for a in range(update.ndim)])
    length = cache.shape[options.axis + (layer is not None)]
    step = checks.clamp_step(step, update.shape[options.axis], length)
    return _write(plan, cache, quantize(update, scale, _real_dtype(cache)), step, layer, options.axis)


def _shift(
    plan: _Plan, options: _Options, cache: Pages, update: Array, step: Array, layer: Array | None
) -> Pages:
    step = checked(step, step >= -1, "step is below -1")
    return _write(plan, cache, cast(update, _real_dtype(cache)), step, layer, options.axis)


def _write(plan: _Plan, cache: Pages, update: Array, step: Array, layer: Array | None, axis: int) -> Pages:
    """Runs the implementation on the cache as it is stored."""
    length = cache.shape[axis + (layer is not None)]
    update = jax.lax.slice_in_dim(update, 0, min(length, update.shape[axis]), axis=axis)
    if not length or not all(n for a, n in enumerate(update.shape) if a != axis):
        return cache
    index, exists = checks.clamp_layer(layer, cache.shape[0])
    step = jnp.where(exists, step, -1)

    def on_stack(stack: Array, update: Array, labels: str) -> Array:
        return plan.run(KVCacheArgs(stack, update, step, index, labels))

    if isinstance(cache, Pool):
        return cache.with_data(on_stack(cache.data, cache.layout.encode(update).swapaxes(1, 2), "BHs"))
    added = (0,) * (layer is None) + (1,) * (axis == 0)  # The axes of layers and of sequences.
    update, axis = (update, axis) if axis else (update[None], 1)
    labels = "B" + anonymous(update.ndim - 2)
    return on_stack(jnp.expand_dims(cache, added), update, f"{labels[:axis]}s{labels[axis:]}").squeeze(added)
