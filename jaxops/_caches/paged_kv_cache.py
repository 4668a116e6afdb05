"""`PagedKVCache`: the pages of every layer, their table and their allocator, as one immutable pytree."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import allocator
from jaxops._caches.base import BaseCache, as_layer_scales, check_sizes, device_layout
from jaxops._caches.clearing import PageCopies, prepare_pages
from jaxops._core.pool import Pool
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes, serializable
from jaxops._dispatch.tuning import Implementation
from jaxops._parallel.sharding import is_concrete


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class PagedKVCache(BaseCache):
    """Keys and values of `B` sequences in one pool of pages, with an allocator that runs under `jit`.

    Forked sequences share pages, and a shared page is copied when one of them writes into it. `keys`,
    `values` and `pools[name]` go to the paged operators with `page_table`, `lengths` and `layer=`.
    """

    page_table: Array
    """`[B, max_pages]`, -1 past each sequence's pages."""
    pools: dict[str, Pool]
    """The storage added by `with_pool`."""
    _ledger: allocator.Ledger

    @classmethod
    def create(
        cls,
        *,
        layers: int,
        pages: int,
        sequences: int,
        max_len: int,
        kv_heads: int,
        head_dim: int,
        page_size: int = 64,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
    ) -> Self:
        """An empty cache, laid out for the default device.

        `pages` are shared by all `sequences`, each of at most `max_len` tokens. The scales of an fp8
        `dtype` are each a scalar, `[kv_heads]` or `[layers, kv_heads]`.
        """
        check_sizes(layers=layers, pages=pages, sequences=sequences, max_len=max_len)
        check_sizes(kv_heads=kv_heads, head_dim=head_dim, page_size=page_size)
        layout = device_layout(dtype, page_size, head_dim)
        return cls(
            keys=Pool.zeros(layers, pages, kv_heads, layout),
            values=Pool.zeros(layers, pages, kv_heads, layout),
            k_scale=as_layer_scales("k_scale", k_scale, layers, kv_heads),
            v_scale=as_layer_scales("v_scale", v_scale, layers, kv_heads),
            lengths=jnp.zeros(sequences, jnp.int32),
            _requested=jnp.zeros(sequences, jnp.int32),
            _granted=jnp.zeros(sequences, jnp.int32),
            _blank_until=jnp.full(sequences, max_len, jnp.int32),
            max_len=max_len,
            page_table=jnp.full((sequences, ceil_div(max_len, page_size)), -1, jnp.int32),
            pools={},
            _ledger=allocator.Ledger.empty(sequences, pages),
        )

    @property
    def page_size(self) -> int:
        return self.keys.layout.page_size

    @property
    def pages_used(self) -> Array:
        return self.keys.data.shape[-4] - self.pages_free

    @property
    def pages_free(self) -> Array:
        return self._ledger.num_free[..., 0]

    def with_pool(self, name: str, *, heads: int, head_dim: int, dtype: DTypeLike = jnp.bfloat16) -> Self:
        """Adds zeroed storage for more rows per token, such as an indexer's keys, under the same table."""
        check_sizes(heads=heads, head_dim=head_dim)
        if name in self.pools:
            raise ValueError(f"name is {name!r}, but the cache has a pool of that name already")
        layout = device_layout(dtype, self.page_size, head_dim)
        pool = Pool.zeros(self.keys.shape[0], self.keys.pages, heads, layout)
        pool = pool.with_marker(jnp.zeros((0,) * pool.ndim, int))
        return dataclasses.replace(self, pools={**self.pools, name: pool})

    @refuses_symbolic_sizes
    def write_pool(
        self, name: str, layer: ArrayLike, rows: ArrayLike, *, implementation: Implementation | None = None
    ) -> Self:
        """`write` for a pool added by `with_pool`."""
        if name not in self.pools:
            raise ValueError(f"name is {name!r}, but the pools added by with_pool are {list(self.pools)}")
        pool = self._store("rows", self.pools[name].awaiting_rows(False), layer, rows, None, implementation)
        cache = dataclasses.replace(self, pools={**self.pools, name: pool})
        return cache._drop_tokens_without_rows(rows=rows)

    def append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike | None = None) -> tuple[Self, Array]:
        """`extend`, then `write` for every layer. `k` and `v` are `[layers, B, T, G, D]`.

        `counts` defaults to `T`. Returns the cache and `admitted`. Follow it with `write_pool` for each pool
        that `with_pool` added: until then, reading that pool or starting another step raises.
        """
        cache, admitted = super().append(k, v, counts)
        pools = {name: pool.awaiting_rows(True) for name, pool in cache.pools.items()}
        return dataclasses.replace(cache, pools=pools), admitted

    def _reserve(self, counts: Array, fits: Array, clear_all: Array) -> tuple[Self, Array, PageCopies]:
        for name, pool in self.pools.items():
            checks.as_written(f"the pool {name!r}", pool)
        got = allocator.reserve(self.page_table, self._ledger, self.lengths, counts, fits, self.page_size)
        grows = got.admitted & (counts > 0)

        # A last page keeps its tokens. It may be shared, or hold forgotten tokens after them.
        kept = self.lengths % self.page_size
        is_copied = got.new_last_page != got.old_last_page
        last_pages = grows & (kept > 0) & (is_copied | (self._blank_until < self.max_len))

        # The pages that were taken lie above the stack's new top. Those that are not blank are wiped.
        top = got.ledger.num_free[0]
        blank = got.ledger.num_blank[0]
        wiped_end = top + got.num_taken
        wipes_all = clear_all & (wiped_end > jnp.maximum(top, blank))
        wiped_start = jnp.where(wipes_all, blank, jnp.maximum(top, blank))
        num_blank = jnp.where(wipes_all, top, jnp.minimum(top, blank))

        cache = dataclasses.replace(
            self,
            page_table=got.page_table,
            _ledger=dataclasses.replace(got.ledger, num_blank=num_blank[None]),
            _blank_until=jnp.where(grows, self.max_len, self._blank_until),
        )
        # Of those who share a page, only the last in order can keep it, so it is copied before it is cut.
        copies = PageCopies(
            got.ledger.free_pages,
            wiped_start,
            wiped_end,
            last_pages,
            got.old_last_page,
            got.new_last_page,
            kept,
        )
        return cache, got.admitted, copies

    def _prepare_rows(self, work: PageCopies) -> Self:
        if all(map(is_concrete, work)) and work.is_empty():
            return self  # An eager call would copy every pool.
        keys, values, pools = prepare_pages((self.keys, self.values, self.pools), work)
        return dataclasses.replace(self, keys=keys, values=values, pools=pools)

    def _release(self, cleared: Array) -> Self:
        page_table, ledger = allocator.trim(self.page_table, self._ledger, self.lengths, self.page_size)
        return dataclasses.replace(self, page_table=page_table, _ledger=ledger)

    def _take(self, sources: Array) -> Self:
        page_table, ledger = allocator.copy_rows(self.page_table, self._ledger, sources)
        page_table, ledger = allocator.trim(page_table, ledger, self.lengths, self.page_size)
        return dataclasses.replace(self, page_table=page_table, _ledger=ledger)

    def _as_pages(self, pool: Pool) -> tuple[Pool, Array]:
        return pool, self.page_table
