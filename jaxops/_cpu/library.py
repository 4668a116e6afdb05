"""Loads the compiled library, and calls its handlers."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.config import config_for
from jaxops._core.errors import UnsupportedError
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaled_rows import CodeLayout
from jaxops._core.target import Target

FORMATS = tuple(
    map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8))
)
"""The types of the keys and values that the kernels read, in the order of `Format` in `native/pages.h`."""

_HANDLERS = ("jaxops_attention", "jaxops_indexer", "jaxops_store", "jaxops_top_k")


@dataclasses.dataclass(frozen=True)
class Config:
    most_lanes: int = 16
    """The widest vector to use, if there is one: 16 floats for AVX-512, 8 for AVX2, 4 for any other."""


class Layout(NamedTuple):
    """Where an array's tokens lie, as in `native/pages.h`."""

    dtype: np.dtype[np.generic]
    dim: int
    page_size: int
    pages: int
    heads: int
    first_byte: int
    token_bytes: int
    head_bytes: int
    page_bytes: int
    scale_block: int = 0
    coded: int = 0
    wide: int = 0

    def as_attribute(self) -> dict[str, np.int64]:
        fields = self._asdict()
        fields["format"] = FORMATS.index(fields.pop("dtype"))
        return {name: np.int64(int(value)) for name, value in fields.items()}


@functools.cache
def load() -> None:
    """Registers the handlers with XLA, or raises `UnsupportedError`."""
    spec = importlib.util.find_spec("jaxops._cpu._kernels")
    if spec is None or spec.origin is None:
        raise UnsupportedError(
            "the CPU kernels are not built; install jaxops with pip on a machine that has a C++17 compiler"
        )
    try:
        library = ctypes.CDLL(spec.origin)
        for name in _HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, jax.errors.JaxRuntimeError) as error:
        raise UnsupportedError(f"the CPU kernels do not load, so install jaxops again: {error}") from error


def unreadable(*layouts: PageLayout) -> str | None:
    """Why the kernels cannot read these pages, if so."""
    for layout in layouts:
        if layout.dtype not in FORMATS:
            return f"the pages are {layout.dtype}; of the fp8 types it reads float8_e4m3fn and float8_e5m2"
    return None


def describe(pool: Pool) -> Layout:
    layout = pool.layout
    sizes = (layout.dtype, layout.head_dim, layout.page_size, pool.pages, pool.heads)
    scaling = (
        (layout.scale_block, layout.coded, layout.wide_channels) if isinstance(layout, CodeLayout) else ()
    )
    return Layout(*sizes, *(x * pool.data.dtype.itemsize for x in pool.strides), *scaling)


def describe_sequences(x: Array) -> Layout:
    """A `[B, S, G, D]` array, as one page for each sequence."""
    (batch, length, heads, dim), head = x.shape, x.shape[3] * x.dtype.itemsize
    return Layout(x.dtype, dim, length, batch, heads, 0, heads * head, head, length * heads * head)


def most_lanes(target: Target) -> np.int64:
    return np.int64(config_for(Config, target).most_lanes)


def call(
    handler: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *arrays: Array,
    aliases: dict[int, int] | None = None,
    **options: Any,
) -> Any:
    """`aliases` gives, for an array that the handler overwrites, the result that takes its place."""
    attributes = {name: x.as_attribute() if isinstance(x, Layout) else x for name, x in options.items()}
    return jax.ffi.ffi_call(handler, results, input_output_aliases=aliases)(*arrays, **attributes)


# A compiled program that another process saved calls the handlers without being traced here. Registering them
# starts no back end, and if it fails, the first call that asks for a CPU kernel says why.
with contextlib.suppress(UnsupportedError):
    load()
