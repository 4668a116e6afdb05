"""`KVCache`: one buffer of `max_len` tokens per sequence, for every layer, as one immutable pytree."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches.base import BaseCache
from jaxops._caches.clearing import BLOCK_ROWS, RowRanges, clear_rows
from jaxops._caches.requirements import Requirements
from jaxops._caches.state import Part
from jaxops._caches.storage import as_value_dim, check_sizes, common_fields, keys_and_values
from jaxops._core.pool import Pool
from jaxops._core.sizes import ceil_div
from jaxops._dispatch.export import serializable
from jaxops._ops.cache.contiguous import kv_cache_update
from jaxops._parallel.sharding import is_concrete

# Attention reads a sequence's buffer as one large page, so it holds a whole number of the kernels' tiles.
_TILE = 128


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVCache(BaseCache):
    """Keys and values of `B` sequences in contiguous buffers. Its methods are `PagedKVCache`'s.

    `keys` and `values` stand for `[layers, B, max_len, G, D]` arrays, and go to `kv_cache_update` and
    `kv_cache_shift` with `layer=`. `fork` and `reorder` copy the buffers.
    """

    dropped: Array
    """`[B]`: whether a sequence was refused, and so a write dropped, since it was last freed."""

    @classmethod
    def create(
        cls,
        *,
        layers: int,
        sequences: int,
        max_len: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        v_head_dim: int | None = None,
        latent: bool = False,
    ) -> Self:
        """An empty cache, laid out for the default device. The arguments are `PagedKVCache.create`'s."""
        check_sizes(layers=layers, sequences=sequences, max_len=max_len, kv_heads=kv_heads, head_dim=head_dim)
        value_dim = as_value_dim(head_dim, v_head_dim, latent, v_scale)
        shape = (layers, sequences, kv_heads)
        keys, values = keys_and_values(shape, dtype, max_len, head_dim, value_dim, _TILE)
        return cls(
            keys=keys,
            values=values,
            **common_fields(layers, sequences, max_len, kv_heads, k_scale, v_scale),
            windows=None,
            dropped=jnp.zeros(sequences, bool),
        )

    def _reserve(
        self, requirements: Requirements, counts: Array, fits: Array, clear_all: Array
    ) -> tuple[Self, Array, RowRanges]:
        needed = self.lengths + jnp.where(fits, counts, 0)
        start = jnp.maximum(self._blank_until, self.lengths)
        block_end = ceil_div(jnp.where(clear_all, self.max_len, needed), BLOCK_ROWS) * BLOCK_ROWS
        end = jnp.where(needed > start, block_end, start)
        cache = dataclasses.replace(self, dropped=self.dropped | ~fits, _blank_until=end)
        return cache, fits, RowRanges(start, end)

    def _prepare_rows(self, work: RowRanges) -> Self:
        if all(map(is_concrete, work)) and np.array_equal(work.start, work.end):
            return self  # An eager call would copy the buffers.
        return self._with_pools({name: clear_rows(part.pool, work) for name, part in self._parts().items()})

    def _release(self, cleared: Array) -> Self:
        return dataclasses.replace(self, dropped=self.dropped & ~cleared)

    def _take(self, sources: Array) -> Self:
        def take(data: Array) -> Array:
            sharding = jax.typeof(data).sharding
            return data.at[:, sources].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)

        keys, values = jax.tree.map(take, (self.keys, self.values))
        return dataclasses.replace(self, keys=keys, values=values, dropped=self.dropped[sources])

    def _renew(self, sequence: Array, window_start: Array, length: Array, fits: Array) -> tuple[Self, Array]:
        return self._release(fits & (jnp.arange(self.sequences, dtype=jnp.int32) == sequence)), fits

    def _as_pages(self, part: Part) -> tuple[Pool, Array]:
        layout = dataclasses.replace(part.pool.layout, page_size=part.pool.layout.rows)
        table = jnp.arange(self.sequences, dtype=jnp.int32)[:, None]
        return Pool(part.pool.data, layout, own_pages=True), table

    def _put(self, part: Part, rows: ArrayLike, step: Array, **options: Any) -> Pool:
        if "q_offsets" in options or jnp.shape(rows)[1] > 1:  # Ragged rows need the store's counts.
            return super()._put(part, rows, step, **options)
        del options["counts"]
        return kv_cache_update(part.pool, rows, step, **options)
