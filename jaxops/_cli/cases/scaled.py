"""Gives a call of either paged attention pages with a scale for each token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import F32, FP8, LAYER, Input, Storage, normal
from jaxops._core.pool import Pool
from jaxops._core.scaled_rows import ScaledLayout


class Scaling(NamedTuple):
    """The arguments of a cache's `create`."""

    dtype: DTypeLike
    scale_block: int
    wide_channels: int = 0

    def layout(self, page_size: int, dim: int, platform: str) -> ScaledLayout:
        layout = ScaledLayout.of(self.dtype, page_size, dim, self.scale_block, self.wide_channels)
        return layout.for_platform(platform)

    def stored(self, pages: Array) -> Pool:
        """One layer of storage that holds these `[P, G, page_size, D]` pages."""
        layout = self.layout(pages.shape[2], pages.shape[3], jax.default_backend())
        return Pool(layout.encode_pages(pages[None]), layout)


INT8_HEADS, FP8_HEADS, DEEPSEEK = Scaling(jnp.int8, 128), Scaling(FP8, 128), Scaling(FP8, 128, 64)


def _pages_of(call: Call) -> dict[str, Input]:
    return {name: x for name, x in call.inputs.items() if name.endswith("_pages") and isinstance(x, Input)}


def beside_scales(call: Call, dtype: DTypeLike, scale_block: int) -> Call:
    """Plain pages of codes, with a `k_scale` and a `v_scale` for each token."""
    for name, pages in _pages_of(call).items():
        shape = (*pages.shape[:-1], pages.shape[-1] // scale_block)
        scales = Input(shape, F32, lambda rng, shape: np.exp2(rng.uniform(-6, -4, shape)))
        call = call.passing(**{name: normal(dtype, *pages.shape, scale=20), f"{name[0]}_scale": scales})
    return call


def in_rows(call: Call, scaling: Scaling) -> Call:
    """For the check, which takes only arrays: the call first stores its pages as a cache would."""

    def operator(**arguments: Array) -> object:
        pools = {name: scaling.stored(arguments[name]) for name in _pages_of(call)}
        return call.operator(**{**arguments, **pools}, layer=0)

    return dataclasses.replace(call, operator=operator)


def in_storage(call: Call, scaling: Scaling) -> Call:
    """For the compilers: the pages are one of two layers of a cache's storage."""

    def storage(pages: Input) -> Storage:
        count, heads, page_size, dim = pages.shape
        return Storage(lambda platform: Pool.zeros(2, count, heads, scaling.layout(page_size, dim, platform)))

    return call.passing(**{name: storage(x) for name, x in _pages_of(call).items()}, layer=LAYER)
