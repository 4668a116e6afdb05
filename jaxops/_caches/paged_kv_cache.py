"""`PagedKVCache`: the pages of every layer, their table and their allocator, as one immutable pytree."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import prefixes as saved_prefixes
from jaxops._caches import routes, sliding, step_rows
from jaxops._caches.allocator import Ledger, Paging
from jaxops._caches.base import BaseCache
from jaxops._caches.failures import fail, mark_rows
from jaxops._caches.paged_state import PagedState, Prefixes
from jaxops._caches.state import Part
from jaxops._caches.storage import (
    as_value_dim,
    check_sizes,
    common_fields,
    device_layout,
    keys_and_values,
    with_scales,
)
from jaxops._core.pool import Pool
from jaxops._core.scaling import is_fp8
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes, serializable
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.indexer.paged import paged_lightning_indexer


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class PagedKVCache(PagedState, BaseCache):
    """Keys and values of `B` sequences in one pool of pages, with an allocator that runs under `jit`.

    Forked sequences share pages, and a shared page is copied when one of them writes into it. `keys`,
    `values` and `pools[name]` go to the paged operators with `page_table`, `lengths` and `layer=`. Where
    there are both full layers and window layers, `keys` and `values` hold only the full ones.
    """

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
        v_head_dim: int | None = None,
        latent: bool = False,
        windows: Sequence[int | None] | None = None,
        window_pages: int | None = None,
        prefixes: int = 0,
    ) -> Self:
        """An empty cache, laid out for the default device.

        Args:
            pages: The pages of each full layer, which all `sequences` share.
            max_len: The most tokens that a sequence may have.
            k_scale: For an fp8 `dtype`: a scalar, `[kv_heads]` or `[layers, kv_heads]`, above 0. So is
                `v_scale`.
            v_head_dim: The size of a value's head, by default `head_dim`.
            latent: Whether the values are the keys' first `v_head_dim` channels, and so are not stored.
            windows: For each layer, how many positions a query sees, or None for a full layer.
            window_pages: The pages of each window layer. By default every sequence and prefix has enough
                for the widest window and a step of 512 tokens. A step that all of them cannot hold raises.
            prefixes: How many prefixes `save_prefix` can hold.
        """
        check_sizes(layers=layers, pages=pages, sequences=sequences, max_len=max_len)
        check_sizes(kv_heads=kv_heads, head_dim=head_dim, page_size=page_size)
        value_dim = as_value_dim(head_dim, v_head_dim, latent, v_scale)
        windows = routes.as_windows(windows, layers)
        prefixes = checks.as_static_int("prefixes", prefixes, 0)
        max_pages = ceil_div(max_len, page_size)

        def storage(layers: int, pages: int, slides: bool) -> tuple[Pool, Pool | int, Paging]:
            keys, values = keys_and_values((layers, pages, kv_heads), dtype, page_size, head_dim, value_dim)
            table = jnp.full((sequences, max_pages), -1, jnp.int32)
            return keys, values, Paging(table, Ledger.empty(sequences, pages, slides))

        sizes = [window for window in windows or () if window]
        kinds = [storage(layers - len(sizes), pages, slides=False)] if len(sizes) < layers else []
        if window_pages is not None:
            check_sizes(window_pages=window_pages)
        elif sizes:
            window_pages = (sequences + prefixes) * sliding.default_pages(max(sizes), page_size, max_len)
            window_pages = min(window_pages, pages) if kinds else window_pages  # A full layer runs out first.
        if sizes and window_pages:
            kinds.append(storage(len(sizes), window_pages, slides=True))

        keys, values, (page_table, ledger) = kinds[0]
        *window_pools, window_paging = kinds[1] if len(kinds) > 1 else (None, None, None)
        named = zip(("window_keys", "window_values"), window_pools, strict=True)
        return cls(
            keys=keys,
            values=values,
            **common_fields(layers, sequences, max_len, kv_heads, k_scale, v_scale),
            windows=windows,
            page_table=page_table,
            pools={},
            pool_scales={},
            _ledger=ledger,
            _window_pools={name: pool for name, pool in named if isinstance(pool, Pool)},
            _window_paging=window_paging,
            _prefixes=Prefixes.empty(prefixes, max_pages, len(kinds)) if prefixes else None,
        )

    @property
    def pages_used(self) -> Array:
        return self.keys.data.shape[-4] - self.pages_free

    @property
    def pages_free(self) -> Array:
        return self._ledger.num_free[..., 0]

    @property
    def window_pages_used(self) -> Array:
        pages = self._pagings[-1].ledger.references.shape[-1] if self.windows else 0
        return pages - self.window_pages_free

    @property
    def window_pages_free(self) -> Array:
        return self._pagings[-1].ledger.num_free[..., 0] if self.windows else jnp.zeros_like(self.pages_free)

    @property
    def prefix_lengths(self) -> Array:
        """`[prefixes]`: the tokens of each prefix, and 0 for a free one."""
        return self.lengths[..., :0] if self._prefixes is None else self._prefixes.lengths

    @property
    def prefix_failed(self) -> Array:
        """`[prefixes]`: whether each was saved from a sequence that had failed, or that does not exist."""
        return self.failed[..., :0] if self._prefixes is None else self._prefixes.failed

    def with_pool(
        self, name: str, *, heads: int, head_dim: int, dtype: DTypeLike | None = None, scaled: bool = False
    ) -> Self:
        """Adds zeroed storage for more rows per token, such as an indexer's keys, under `page_table`.

        `dtype` is bfloat16 by default. A `scaled` pool is fp8, by default `float8_e4m3fn`, with one float32
        scale a token, which `write_pool` finds and `select` applies.
        """
        check_sizes(heads=heads, head_dim=head_dim)
        if name in self.pools:
            raise ValueError(f"name is {name!r}, but the cache has a pool of that name already")
        scaled = checks.as_flag("scaled", scaled)
        if dtype is None:
            dtype = jnp.float8_e4m3fn if scaled else jnp.bfloat16

        def zeros(heads: int, head_dim: int, dtype: DTypeLike) -> Pool:
            layout = device_layout(dtype, self.page_size, head_dim)
            return Pool.zeros(self.layers, self.keys.pages, heads, layout)

        pool = zeros(heads, head_dim, dtype)
        if scaled and not is_fp8(pool.dtype):
            raise ValueError(f"dtype is {pool.dtype}, but a scaled pool is fp8; leave out dtype or scaled")
        pools = self.pools | {name: pool.with_marker(jnp.zeros((0,) * pool.ndim, int))}
        scales = self.pool_scales | ({name: zeros(1, 1, jnp.float32)} if scaled else {})
        return dataclasses.replace(self, pools=pools, pool_scales=scales)

    @refuses_symbolic_sizes
    def write_pool(
        self, name: str, layer: ArrayLike, rows: ArrayLike, *, implementation: Implementation | None = None
    ) -> Self:
        """`write` for a pool added by `with_pool`."""
        pool = self._pool(name).awaiting_rows(False)
        layer = routes.as_layer(self, layer)
        unserved = step_rows.find_unserved(self, layer, {"rows": rows})

        def store(pool: Pool, rows: ArrayLike) -> Pool:
            return self._store("rows", Part(pool), layer, rows, implementation=implementation)

        if name in self.pool_scales:
            stored, scales = with_scales(checks.as_floats("rows", rows, fp8=True), pool.dtype)
            written = {f"pools.{name}": store(pool, stored)}
            written[f"pool_scales.{name}"] = store(self.pool_scales[name], scales)
        else:
            written = {f"pools.{name}": store(pool, rows)}
        return fail(self._with_pools(written), unserved)

    @refuses_symbolic_sizes
    def select(
        self,
        name: str,
        layer: ArrayLike,
        q: ArrayLike,
        weights: ArrayLike,
        *,
        top_k: int = 2048,
        sorted: bool = True,
        tree_mask: ArrayLike | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[Array, Array]:
        """`paged_lightning_indexer` over the pool `name`, for this step's padded or packed queries.

        With the `tree_mask` of `attend`, a draft selects only its ancestors, itself and earlier tokens.
        Returns the scores and the `indices` that `attend` takes. A window layer selects within its window.
        The rows of a failed sequence select nothing: `(-inf, -1)`.
        """
        pool = self._pool(name)
        layer = routes.as_layer(self, layer)
        failed_rows = step_rows.find_failed_rows(self, layer, q, tree_mask)
        options: dict[str, Any] = step_rows.describe(self, "q", q, "q_lengths")
        options |= step_rows.within_layer(self, layer, checks.as_array("q", q).shape[:-2], tree_mask)
        options |= {"top_k": top_k, "sorted": sorted, "k_scale": self.pool_scales.get(name)}
        lengths = self._attended_lengths
        selected = paged_lightning_indexer(
            q, pool, weights, self.page_table, lengths, layer=layer, implementation=implementation, **options
        )
        return mark_rows(selected, failed_rows, (-jnp.inf, -1))

    def append(
        self, k: ArrayLike, v: ArrayLike | None = None, counts: ArrayLike | None = None
    ) -> tuple[Self, Array]:
        """`extend`, then `write` for every layer. `k` and `v` are `[layers, B, T, G, D]`.

        `counts` defaults to `T`. Returns the cache and `admitted`. Follow it with `write_pool` for each pool
        that `with_pool` added: until then, reading that pool or starting another step raises.
        """
        cache, admitted = super().append(k, v, counts)
        pools = {name: pool.awaiting_rows(True) for name, pool in cache.pools.items()}
        return dataclasses.replace(cache, pools=pools), admitted

    def save_prefix(self, prefix: ArrayLike, sequence: ArrayLike) -> Self:
        """Makes row `prefix` hold the pages of `sequence` in place of its own, and ends that sequence's step.

        No token is copied. The pages stay, whatever happens to the sequence, until `free_prefix`.
        """
        return saved_prefixes.save(self, prefix, sequence)

    def load_prefix(self, sequence: ArrayLike, prefix: ArrayLike, length: ArrayLike | None = None) -> Self:
        """Replaces `sequence` with the first `length` tokens of a prefix, or with all, and ends its step.

        A `length` above the prefix's raises. With window layers it may be less by only what was `rewindable`
        at `save_prefix`. Any shorter raises too; under `jit` that leaves the sequence empty, and not failed.
        """
        return saved_prefixes.load(self, sequence, prefix, length)

    def free_prefix(self, prefix: ArrayLike) -> Self:
        """Empties a prefix. Those of its pages that nothing else holds become free."""
        return saved_prefixes.free(self, prefix)

    def _pool(self, name: str) -> Pool:
        if name not in self.pools:
            raise ValueError(f"name is {name!r}, but the pools added by with_pool are {list(self.pools)}")
        return self.pools[name]
