"""The arrays of a call, described without being made."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.typing import ArrayLike, NDArray

from jaxops._core.pool import PageLayout, Pool

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
K = 1 << 10
MIB = 1 << 20

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Input:
    """An array that becomes a spec for a compiler, or is drawn when its case runs."""

    shape: Shape
    dtype: DTypeLike
    host_values: Callable[[np.random.Generator, Shape], ArrayLike]
    """The check draws on the host, which compiles nothing."""
    device_values: Callable[[Array, Shape], Array] | None = None
    """The benchmark's arrays have gigabytes, so it draws them on the device. Small ones need not."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * jnp.dtype(self.dtype).itemsize

    def spec(self, platform: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def on_host(self, rng: np.random.Generator) -> NDArray[np.generic]:
        return np.asarray(self.host_values(rng, self.shape)).astype(self.dtype)

    def on_device(self, seed: int) -> Array:
        if self.device_values is None:
            return jnp.asarray(self.on_host(np.random.default_rng(seed)))
        return self.device_values(jax.random.key(seed), self.shape).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Storage:
    """An empty cache pytree, or a pool of one, laid out for a platform. The check takes none."""

    create: Callable[[str], object]

    def spec(self, platform: str) -> object:
        return jax.eval_shape(lambda: self.create(platform))

    def on_device(self, seed: int) -> object:
        return self.create(jax.default_backend())


def normal(dtype: DTypeLike, *shape: int, scale: float = 1) -> Input:
    """Random data, since zeros hide faults and can run faster."""

    def on_device(key: Array, shape: Shape) -> Array:
        values = jax.random.normal(key, shape, BF16)
        return values if scale == 1 else scale * values.astype(F32)

    return Input(shape, dtype, lambda rng, shape: scale * rng.standard_normal(shape, np.float32), on_device)


def on_grid(dtype: DTypeLike, *shape: int) -> Input:
    """Quarters from -1 to 1. Their sums and products are exact, so near ties cannot fall either way.

    The benchmark gets normal values instead, because so many ties would change the cost of a selection.
    """
    return dataclasses.replace(
        normal(dtype, *shape),
        host_values=lambda rng, shape: rng.integers(-4, 5, shape, np.int8) / np.float32(4),
    )


def integers(low: int, high: int, *shape: int) -> Input:
    return Input(shape, jnp.int32, lambda rng, shape: rng.integers(low, high, shape, np.int32))


def given(values: ArrayLike, dtype: DTypeLike = jnp.int32) -> Input:
    return Input(np.shape(values), dtype, lambda *_: values)


def key_indices(keys: int, batch: int, queries: int, slots: int) -> Input:
    """The keys that each query selects. The check's include repeats and empty slots.

    The benchmark's are distinct and in no order, which gives neighbouring queries little in common.
    """
    return dataclasses.replace(
        integers(-1, keys, batch, queries, slots),
        device_values=lambda key, _: lax.top_k(jax.random.uniform(key, (batch, queries, keys)), slots)[1],
    )


def page_table(lengths: Sequence[int], page_size: int) -> Input:
    """A table with room for the longest sequence in every row, which names each page once, shuffled."""
    shape = (len(lengths), math.ceil(max(lengths) / page_size))
    return Input(shape, jnp.int32, lambda rng, shape: rng.permutation(math.prod(shape)).reshape(shape))


def pool(pages: Input, tokens: int) -> Storage:
    """Two layers of such pages as a `PagedKVCache` stores them, each with room for `tokens` at least."""
    count, heads, page_size, dim = pages.shape
    layout = PageLayout.plain(pages.dtype, page_size, dim)
    count = max(count, tokens // page_size)
    return Storage(lambda platform: Pool.zeros(2, count, heads, layout.for_platform(platform)))


LAYER = integers(0, 2)
