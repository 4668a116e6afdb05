"""Operators for long-context LLM inference and training, with Pallas GPU and TPU kernels.

The names in `__all__` and the `jaxops` command are the public interface. Every submodule is private.
"""

import os as _os

# `reference` and `pallas_kernels` stand beside this package in a checkout. Symlinks normally bring them in.
if not _os.path.isdir(_os.path.join(__path__[0], "reference")):
    __path__.append(_os.path.dirname(__path__[0]))

from jaxops._contiguous_tree import KVCache
from jaxops._dispatch import Choice, UnsupportedError, explain, interpret, use_implementation
from jaxops._kv_cache import kv_cache_shift, kv_cache_update
from jaxops._paged_attention import paged_attention
from jaxops._paged_cache import paged_cache_load, paged_cache_store
from jaxops._paged_tree import PagedKVCache

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "KVCache",
    "PagedKVCache",
    "UnsupportedError",
    "explain",
    "interpret",
    "kv_cache_shift",
    "kv_cache_update",
    "paged_attention",
    "paged_cache_load",
    "paged_cache_store",
    "use_implementation",
]
