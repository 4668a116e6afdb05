"""Loads the compiled library, and calls its handlers."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.config import config_for
from jaxops._core.errors import UnsupportedError
from jaxops._core.fused_pool import FusedLayout
from jaxops._core.pool import PageLayout
from jaxops._core.target import Target

FORMATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2)))
"""The types of the keys and values that the kernels read, in the order of `Format` in `native/pages.h`."""

_HANDLERS = ("jaxops_attention", "jaxops_indexer", "jaxops_store", "jaxops_top_k")


@dataclasses.dataclass(frozen=True)
class Config:
    most_lanes: int = 16
    """The widest vector to use, if there is one: 16 floats for AVX-512, 8 for AVX2, 4 for any other."""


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


def describe(layout: PageLayout) -> dict[str, np.int64]:
    """The `Layout` of `native/pages.h`."""
    fused = layout if isinstance(layout, FusedLayout) else None
    fields = {
        "format": FORMATS.index(layout.dtype),
        "page_size": layout.page_size,
        "dim": layout.head_dim,
        "fold": layout.fold,
        "is_fused": fused is not None,
        "first_lane": fused.first_lane if fused else 0,
        "spare_heads": fused.spare_heads if fused else 0,
    }
    return {name: np.int64(value) for name, value in fields.items()}


def most_lanes(target: Target) -> np.int64:
    return np.int64(config_for(Config, target).most_lanes)


def call(handler: str, results: Sequence[jax.ShapeDtypeStruct], *arrays: Array, **options: Any) -> Any:
    return jax.ffi.ffi_call(handler, results)(*arrays, **options)


# A compiled program that another process saved calls the handlers without being traced here. Registering them
# starts no back end, and if it fails, the first call that asks for a CPU kernel says why.
with contextlib.suppress(UnsupportedError):
    load()
