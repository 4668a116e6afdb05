"""Makes an empty cache's state from the arguments of `create`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches.groups import Group, Store
from jaxops._caches.requirements import require
from jaxops._caches.state import State, Windows
from jaxops._caches.step import Step
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaled_rows import ScaledLayout
from jaxops._core.sizes import ceil_div, round_up
from jaxops._core.target import find_target
from jaxops._dispatch import checks
from jaxops._parallel.sharding import variance

# Attention reads a contiguous buffer as one large page, so it holds a whole number of the kernels' tiles.
_TILE = 128
_STEP_TOKENS = 512

LayerSizes = int | Sequence[int | None]
"""One size for all layers, or one for each."""


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        checks.as_static_int(name, size, 1)


class Scaling(NamedTuple):
    """The arguments of `create` that give each token scales of its own."""

    scale_block: int
    wide_channels: int

    def check(self, name: str, dim: int) -> None:
        coded = dim - self.wide_channels
        if coded <= 0:
            raise ValueError(f"wide_channels is {self.wide_channels}, but {name} is {dim}; expected fewer")
        if coded % self.scale_block:
            channels = f"{name}, {dim}" + f", less {self.wide_channels} wide_channels" * (
                self.wide_channels > 0
            )
            raise ValueError(f"scale_block is {self.scale_block}, which does not divide {channels}")


def as_scaling(
    scale_block: int | None, wide_channels: int, k_scale: ArrayLike | None, v_scale: ArrayLike | None
) -> Scaling | None:
    wide_channels = checks.as_static_int("wide_channels", wide_channels, 0)
    if scale_block is None:
        if wide_channels:
            raise ValueError(
                f"wide_channels is {wide_channels}, but only a cache with a scale_block has those"
            )
        return None
    if k_scale is not None or v_scale is not None:
        raise ValueError(
            "scale_block was given with k_scale or v_scale; write finds the scales, so drop those"
        )
    return Scaling(checks.as_static_int("scale_block", scale_block, 1), wide_channels)


def _as_stored_dtype(given: DTypeLike, is_scaled: bool) -> DTypeLike:
    try:
        is_int8 = np.dtype(given) == np.int8
    except TypeError:
        is_int8 = False
    if is_int8 and not is_scaled:
        raise TypeError("dtype is int8, which needs a scale for each token: give create a scale_block")
    if is_int8:
        return np.dtype(np.int8)
    dtype = checks.as_float_dtype("dtype", given)
    numbers = jnp.finfo(dtype)
    if numbers.bits < 8 or float(numbers.min) > 0:
        raise TypeError(
            f"dtype is {dtype}, but a cache needs a type of at least 8 bits that has zero and negative "
            "numbers, such as float8_e4m3fn"
        )
    if is_scaled and numbers.bits > 8:
        raise TypeError(f"dtype is {dtype}, but scale_block is for 8 bits; expected int8 or fp8")
    return dtype


class Row(NamedTuple):
    """What a store holds for one token."""

    dtype: DTypeLike
    heads: int
    head_dim: int
    value_dim: int
    latent: bool
    scaling: Scaling | None = None

    @classmethod
    def of(
        cls,
        dtype: DTypeLike,
        heads: int,
        head_dim: int,
        value_dim: int,
        latent: bool,
        scaling: Scaling | None = None,
    ) -> Self:
        dtype = _as_stored_dtype(dtype, is_scaled=scaling is not None)
        if checks.as_flag("latent", latent) and value_dim > head_dim:
            raise ValueError(
                f"v_head_dim is {value_dim}, but a latent cache's values are the first channels of its keys, "
                f"and head_dim is {head_dim}"
            )
        if scaling:
            scaling.check("head_dim", head_dim)
            if not latent:
                scaling.check("v_head_dim", value_dim)
        return cls(dtype, heads, head_dim, value_dim, latent, scaling)

    def store(self, layers: Iterable[int], pages: int, page_size: int, contiguous: bool = False) -> Store:
        """Zeros, laid out for the default device."""
        layers = tuple(layers)

        def zeros(dim: int) -> Pool:
            layout = PageLayout.plain(self.dtype, page_size, dim)
            if self.scaling:
                layout = ScaledLayout.of(self.dtype, page_size, dim, *self.scaling)
            layout = layout.padded(round_up(page_size, _TILE if contiguous else 1), layout.lanes)
            layout = layout.for_platform(find_target().platform, may_fold=not contiguous)
            return Pool.zeros(len(layers), pages, self.heads, layout, contiguous)

        values = None if self.latent else zeros(self.value_dim)
        shape = (self.heads, self.head_dim)
        return Store(zeros(self.head_dim), values, None, self.value_dim, shape, layers, name=None)


def as_rows(
    layers: int,
    dtype: DTypeLike,
    kv_heads: LayerSizes,
    head_dim: LayerSizes,
    v_head_dim: LayerSizes | None,
    latent: bool,
    scaling: Scaling | None,
) -> dict[int, Row]:
    """The row of each layer that has keys."""
    given = {"kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": v_head_dim}
    for name, sizes in given.items():
        if _is_listed(sizes) and len(sizes) != layers:
            raise ValueError(
                f"{name} has {len(sizes)} entries; expected one int, or one for each of {layers} layers"
            )

    def size(name: str, layer: int, minimum: int = 1, default: int | None = None) -> int:
        sizes = given[name]
        label, x = (f"{name}[{layer}]", sizes[layer]) if _is_listed(sizes) else (name, sizes)
        return checks.as_static_int(label, default if x is None else x, minimum)

    rows = {}
    for layer in range(layers):
        heads = size("kv_heads", layer, 0, default=0) if _is_listed(kv_heads) else size("kv_heads", layer)
        if heads:
            dim = size("head_dim", layer)
            rows[layer] = Row.of(dtype, heads, dim, size("v_head_dim", layer, default=dim), latent, scaling)
    if not rows:
        raise ValueError(f"kv_heads is {kv_heads!r}; at least one layer must have keys")
    return rows


def _is_listed(x: object) -> TypeGuard[Sequence[int | None]]:
    return isinstance(x, list | tuple | range) or (isinstance(x, np.ndarray) and x.ndim > 0)


def stores_of(
    rows: Mapping[int, Row], pages: int, page_size: int, contiguous: bool = False
) -> tuple[Store, ...]:
    """One for each shape, in the order of their first layers."""
    return tuple(
        shape.store([layer for layer, row in rows.items() if row == shape], pages, page_size, contiguous)
        for shape in dict.fromkeys(rows.values())
    )


def default_window_pages(window: int, holders: int, max_len: int, page_size: int) -> int:
    """Enough for each sequence and prefix to have its window and a step of 512 tokens."""
    return holders * ceil_div(min(page_size - 1 + window - 1 + _STEP_TOKENS, max_len), page_size)


def as_windows(windows: object, layers: int) -> Windows:
    if windows is None:
        return (None,) * layers
    if not isinstance(windows, Sequence | np.ndarray) or len(windows) != layers:
        raise ValueError(
            f"windows is {windows!r}; expected one entry for each of the {layers} layers: "
            "an int, or None for a full layer"
        )
    return tuple(
        None if window is None else checks.as_static_int(f"windows[{layer}]", window, 1)
        for layer, window in enumerate(windows)
    )


def empty_state(
    step: Step,
    groups: Iterable[Group],
    windows: Windows,
    k_scale: ArrayLike | None,
    v_scale: ArrayLike | None,
) -> State:
    """A traced scale that is wrong fails every sequence."""
    state = State(step, tuple(groups), None, None, None, windows)
    if v_scale is not None and state.main_store.values is None:
        raise ValueError("v_scale was given, but a latent cache stores no values; k_scale applies to both")
    shape = (state.layers, state.scale_heads)
    scales = (_as_scales("k_scale", k_scale, *shape), _as_scales("v_scale", v_scale, *shape))
    for scale in jax.tree.leaves(scales):
        if not variance(scale):  # The devices that divide the heads in a `shard_map` must agree on `failed`.
            step = step.replace(failed=step.failed | jnp.isnan(scale).any())
    return state.replace(step=step, k_scale=scales[0], v_scale=scales[1])


def _as_scales(name: str, scale: ArrayLike | None, layers: int, heads: int) -> Array | None:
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
