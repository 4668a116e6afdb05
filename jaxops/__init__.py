"""Operators for long-context LLM inference and training, with Pallas GPU and TPU kernels.

The names in `__all__` and in `compat.__all__`, and the `jaxops` command, are the public interface.
"""

import os as _os

# `reference` and `pallas_kernels` stand beside this package in a checkout. Symlinks normally bring them in.
if not _os.path.isdir(_os.path.join(__path__[0], "reference")):
    __path__.append(_os.path.dirname(__path__[0]))

from jaxops import compat
from jaxops._caches.kv_cache import KVCache
from jaxops._caches.paged_kv_cache import PagedKVCache
from jaxops._core.args.cache import Layout
from jaxops._core.errors import UnsupportedError
from jaxops._core.pool import Pages, Pool
from jaxops._dispatch.choice import Choice, batch_invariant, explain, interpret, use_implementation
from jaxops._dispatch.tuning import Implementation, Tuned
from jaxops._ops.attention.paged import paged_attention
from jaxops._ops.balanced_order import balanced_order
from jaxops._ops.cache.contiguous import kv_cache_shift, kv_cache_update
from jaxops._ops.cache.paged import paged_cache_load, paged_cache_store
from jaxops._ops.drop_in.attention import dot_product_attention
from jaxops._ops.indexer.blocks import block_indexer
from jaxops._ops.indexer.key_range import key_range_from_offsets, key_range_from_segment_ids
from jaxops._ops.indexer.lightning import lightning_indexer, lightning_indexer_grad
from jaxops._ops.indexer.paged import paged_block_indexer, paged_lightning_indexer
from jaxops._ops.norm import (
    add_dynamic_quant_rms_norm,
    add_quant_rms_norm,
    dynamic_quant_rms_norm,
    quant_rms_norm,
)
from jaxops._ops.range_attention.attention import range_attention
from jaxops._ops.range_attention.merge import merge_attention
from jaxops._ops.sparse.attention import sparse_attention
from jaxops._ops.sparse.kl_loss import indexer_kl_loss
from jaxops._ops.sparse.paged import paged_sparse_attention
from jaxops._ops.sparse.warmup_loss import indexer_warmup_loss
from jaxops._ops.sum import sum
from jaxops._ops.top_k import top_k

__version__ = "0.2.0"

__all__ = [
    "Choice",
    "Implementation",
    "KVCache",
    "Layout",
    "PagedKVCache",
    "Pages",
    "Pool",
    "Tuned",
    "UnsupportedError",
    "add_dynamic_quant_rms_norm",
    "add_quant_rms_norm",
    "balanced_order",
    "batch_invariant",
    "block_indexer",
    "compat",
    "dot_product_attention",
    "dynamic_quant_rms_norm",
    "explain",
    "indexer_kl_loss",
    "indexer_warmup_loss",
    "interpret",
    "key_range_from_offsets",
    "key_range_from_segment_ids",
    "kv_cache_shift",
    "kv_cache_update",
    "lightning_indexer",
    "lightning_indexer_grad",
    "merge_attention",
    "paged_attention",
    "paged_block_indexer",
    "paged_cache_load",
    "paged_cache_store",
    "paged_lightning_indexer",
    "paged_sparse_attention",
    "quant_rms_norm",
    "range_attention",
    "sparse_attention",
    "sum",
    "top_k",
    "use_implementation",
]
