"""Makes the fields of an empty cache from the arguments of `create`, and scales rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches.requirements import require
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaling import quantize
from jaxops._core.sizes import round_up
from jaxops._core.target import find_target
from jaxops._dispatch import checks
from jaxops._parallel.sharding import variance


class Channels(int):
    """The values of a latent cache: this many of the keys' first channels. It is a pytree with no leaves."""


jax.tree_util.register_pytree_node(Channels, lambda x: ((), int(x)), lambda count, _: Channels(count))
jax.export.register_pytree_node_serialization(
    Channels,
    serialized_name="jaxops.Channels",
    serialize_auxdata=lambda count: str(count).encode(),
    deserialize_auxdata=int,
)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        checks.as_static_int(name, size, 1)


def device_layout(dtype: DTypeLike, page_size: int, head_dim: int, tile: int | None = None) -> PageLayout:
    """The layout for the default device. With `tile`, a page is unfolded rows, a multiple of that many."""
    dtype = checks.as_float_dtype("dtype", dtype)
    numbers = jnp.finfo(dtype)
    if numbers.bits < 8 or float(numbers.min) > 0:
        raise TypeError(
            f"dtype is {dtype}, but a cache needs a type of at least 8 bits that has zero and negative "
            "numbers, such as float8_e4m3fn"
        )
    layout = PageLayout.plain(dtype, page_size, head_dim)
    layout = layout.padded(round_up(page_size, tile or 1), head_dim)
    return layout.for_platform(find_target().platform, may_fold=tile is None)


def as_value_dim(head_dim: int, v_head_dim: Any, latent: Any, v_scale: Any) -> int:
    size = head_dim if v_head_dim is None else checks.as_static_int("v_head_dim", v_head_dim, 1)
    if not checks.as_flag("latent", latent):
        return size
    if size > head_dim:
        raise ValueError(
            f"v_head_dim is {size}, but a latent cache's values are the first channels of its keys, "
            f"and head_dim is {head_dim}"
        )
    if v_scale is not None:
        raise ValueError("v_scale was given, but a latent cache stores no values; k_scale applies to both")
    return Channels(size)


def keys_and_values(
    shape: tuple[int, int, int],
    dtype: DTypeLike,
    page_size: int,
    head_dim: int,
    value_dim: int,
    tile: int | None = None,
) -> tuple[Pool, Pool | int]:
    """Zeros for `(layers, pages, heads)`. With a `tile`, each page is the buffer of one sequence."""

    def zeros(dim: int) -> Pool:
        return Pool.zeros(*shape, device_layout(dtype, page_size, dim, tile), contiguous=tile is not None)

    return zeros(head_dim), value_dim if isinstance(value_dim, Channels) else zeros(value_dim)


def common_fields(
    layers: int,
    sequences: int,
    max_len: int,
    heads: int,
    k_scale: ArrayLike | None,
    v_scale: ArrayLike | None,
) -> dict[str, Any]:
    """The scales and the sequences of an empty cache. A traced scale that is wrong fails them all."""
    given = {"k_scale": k_scale, "v_scale": v_scale}
    scales = {name: _as_layer_scales(name, scale, layers, heads) for name, scale in given.items()}
    failed = jnp.zeros(sequences, bool)
    for scale in jax.tree.leaves(scales):
        if not variance(scale):  # The devices that divide the heads in a `shard_map` must agree on `failed`.
            failed |= jnp.isnan(scale).any()
    zeros = {
        name: jnp.zeros(sequences, jnp.int32) for name in ("lengths", "_first", "_requested", "_granted")
    }
    blank_until = jnp.full(sequences, max_len, jnp.int32)
    return scales | zeros | {"failed": failed, "_blank_until": blank_until, "max_len": max_len}


def _as_layer_scales(name: str, scale: ArrayLike | None, layers: int, heads: int) -> Array | None:
    """A traced entry that is wrong becomes NaN, so that it shows in a sequence that was freed since."""
    if scale is None:
        return None
    array = checks.as_given(name, scale)
    if jnp.iscomplexobj(array) or array.shape not in ((), (heads,), (layers, heads), (layers, 1)):
        raise ValueError(
            f"{name} has shape {array.shape} and type {array.dtype}; "
            f"expected a real scalar, [{heads}] or [{layers}, {heads}]"
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    limits = np.finfo(np.float32)
    message = f"{name} must be above 0 and finite in float32, since a stored number is the real one over it"
    ok = require((array >= limits.tiny) & (array <= limits.max), message, **{name: array})
    return jnp.broadcast_to(jnp.where(ok, array, jnp.nan), (layers, heads))


@functools.partial(jax.jit, static_argnums=1)
def with_scales(rows: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """`[..., G, D]` rows in fp8, and the `[..., 1, 1]` scales by which each token uses its whole range."""
    largest = jnp.abs(rows.astype(jnp.float32)).max((-2, -1), keepdims=True, initial=0)
    scales = jnp.maximum(largest / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)
    return quantize(rows, scales, dtype), scales
