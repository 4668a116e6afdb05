"""`PagedKVCache`: the pages of every layer, their table and their allocator, as one immutable pytree."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import layers as layer_calls
from jaxops._caches import prefixes as saved_prefixes
from jaxops._caches import storage
from jaxops._caches.cache import Cache
from jaxops._caches.page_table import PageTable
from jaxops._caches.requirements import as_scalar
from jaxops._caches.step import Step
from jaxops._core.pool import Pool
from jaxops._core.scaling import is_fp8
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes, serializable
from jaxops._dispatch.tuning import Implementation

_STEP_TOKENS = 512


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class PagedKVCache(Cache):
    """The keys and values of `B` sequences, in one pool of pages. Make one with `create`.

    A step is one `extend`, then a `write` and an `attend` for each layer. The cache is an immutable pytree,
    so a method that changes it returns a new one. Under `jit` with the cache donated, that happens in place.
    Forked sequences share pages, and a shared page is copied when one of them writes into it.

    A bad value raises a `ValueError`. Under `jit` it cannot, so the sequences that the call would have
    changed are marked in `failed`, and the others go on.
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
        """Makes an empty cache, laid out for the default device.

        Args:
            layers: The model's layers.
            pages: The pages of each full layer, which all sequences share.
            sequences: `B`, how many sequences the cache holds.
            max_len: The most tokens that a sequence may have.
            kv_heads: `G`, the heads of keys and of values.
            head_dim: `D`, the size of a key's head.
            page_size: The tokens of a page.
            dtype: The stored type: float32, bfloat16, float16 or fp8.
            k_scale: For fp8, a scalar, `[G]` or `[layers, G]` above 0. A key is stored as `real / k_scale`.
            v_scale: The same for values.
            v_head_dim: The size of a value's head, by default `head_dim`.
            latent: Whether the values are the keys' first `v_head_dim` channels, and so are not stored.
            windows: For each layer, how many positions a query sees, or None for a full layer.
            window_pages: The pages of each window layer. By default every sequence and prefix has enough
                for the widest window and a step of 512 tokens. A step that all of them cannot hold raises.
            prefixes: How many prefixes `save_prefix` can hold.
        """
        storage.check_sizes(layers=layers, pages=pages, sequences=sequences, max_len=max_len)
        storage.check_sizes(kv_heads=kv_heads, head_dim=head_dim, page_size=page_size)
        row = storage.Row.of(dtype, kv_heads, head_dim, v_head_dim, latent)
        windows = storage.as_windows(windows, layers)
        prefixes = checks.as_static_int("prefixes", prefixes, 0)
        full = [layer for layer, window in enumerate(windows) if not window]
        sliding = [layer for layer, window in enumerate(windows) if window]
        widest = max(window or 0 for window in windows)
        if window_pages is None:
            touched = min(page_size - 1 + widest - 1 + _STEP_TOKENS, max_len)
            window_pages = (sequences + prefixes) * ceil_div(touched, page_size)
            window_pages = min(window_pages, pages) if full else window_pages  # A full layer runs out first.
        storage.check_sizes(window_pages=window_pages)

        groups = [
            row.group(members, PageTable.empty(sequences, max_len, count, page_size, window))
            for members, count, window in [(full, pages, None), (sliding, window_pages, widest)]
            if members
        ]
        step = Step.empty(sequences, max_len, keeps_dropped=False)
        state = storage.empty_state(step, groups, windows, k_scale, v_scale)
        return cls(state.replace(prefixes=saved_prefixes.empty(prefixes, state.tables) if prefixes else None))

    @property
    def page_table(self) -> Array:
        """int32 `[B, max_pages]`: the pages of `keys`, `values` and `pools`, and -1 where there is none."""
        return self._state.tables[0].pages

    @property
    def page_size(self) -> int:
        """The tokens of a page."""
        return self._state.tables[0].page_size

    @property
    def pages_used(self) -> Array:
        """How many pages of a full layer are in use; of a window layer, if no layer is full."""
        return self._state.tables[0].allocator.pages - self.pages_free

    @property
    def pages_free(self) -> Array:
        """How many of the same pages are not in use."""
        return self._state.tables[0].allocator.num_free[..., 0]

    @property
    def window_pages_used(self) -> Array:
        """How many pages of a window layer are in use; 0 if there is no such layer."""
        return (self._state.tables[-1].allocator.pages if self.windows else 0) - self.window_pages_free

    @property
    def window_pages_free(self) -> Array:
        """How many pages of a window layer are not in use; 0 if there is no such layer."""
        free = self._state.tables[-1].allocator.num_free[..., 0]
        return free if self.windows else jnp.zeros_like(free)

    @property
    def prefix_lengths(self) -> Array:
        """int32 `[prefixes]`: the tokens of each prefix, and 0 for a free one."""
        return self.lengths[..., :0] if self._state.prefixes is None else self._state.prefixes.lengths

    @property
    def prefix_failed(self) -> Array:
        """bool `[prefixes]`: whether each was saved from a sequence that had failed, or does not exist."""
        return self.failed[..., :0] if self._state.prefixes is None else self._state.prefixes.failed

    @property
    def pools(self) -> dict[str, Pool]:
        """The storage that `with_pool` added, by name, for the paged operators."""
        return {name: store.keys for name, store in self._state.named_stores.items()}

    @property
    def pool_scales(self) -> dict[str, Pool]:
        """The scales of each scaled pool, which `paged_lightning_indexer` takes as `k_scale`."""
        return {name: x.scales for name, x in self._state.named_stores.items() if x.scales is not None}

    def with_pool(
        self, name: str, *, heads: int, head_dim: int, dtype: DTypeLike | None = None, scaled: bool = False
    ) -> Self:
        """Adds a pool of zeros with one more row for each token in every layer, such as an indexer's key.

        It lies under `page_table`, and follows forks, `keep`, prefixes and snapshots.

        Args:
            name: What `write_pool`, `select` and `pools` call it.
            heads: The heads of a row.
            head_dim: The size of each.
            dtype: The stored type: by default bfloat16, or `float8_e4m3fn` if `scaled`.
            scaled: Whether it is fp8 with one float32 scale a token, which `write_pool` finds and `select`
                applies.
        """
        storage.check_sizes(heads=heads, head_dim=head_dim)
        if _as_name(name) in self.pools:
            raise ValueError(f"name is {name!r}, but the cache has a pool of that name already")
        scaled = checks.as_flag("scaled", scaled)
        if dtype is None:
            dtype = jnp.float8_e4m3fn if scaled else jnp.bfloat16
        sizes = (range(self.layers), self.keys.pages, self.page_size)
        store = storage.Row.of(dtype, heads, head_dim, None, latent=True).store(*sizes).replace(name=name)
        if scaled:
            if not is_fp8(store.keys.dtype):
                raise ValueError(
                    f"dtype is {store.keys.dtype}, but a scaled pool is fp8; leave out dtype or scaled"
                )
            store = store.replace(scales=storage.Row(jnp.float32, 1, 1, 1, latent=True).store(*sizes).keys)
        first, *others = self._state.groups
        return type(self)(self._state.replace(groups=(first.replace(stores=(*first.stores, store)), *others)))

    @refuses_symbolic_sizes
    def write_pool(
        self, name: str, layer: ArrayLike, rows: ArrayLike, *, implementation: Implementation | None = None
    ) -> Self:
        """Stores one layer's rows for this step's tokens in a pool from `with_pool`.

        Args:
            name: The pool.
            layer: The layer's number. It may be traced.
            rows: `[B, T, heads, D]` or packed `[tokens, heads, D]`, as in `write`.
            implementation: That of `paged_cache_store`.
        """
        return type(self)(
            layer_calls.write(self._state, _as_name(name), layer, {"rows": rows}, implementation)
        )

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
        **options: Any,
    ) -> tuple[Array, Array]:
        """Runs `paged_lightning_indexer` over a pool for this step's queries, within the layer's window.

        Args:
            name: A pool with one head.
            layer: The layer's number. It may be traced.
            q: The indexer's queries, `[B, T, H, D]` or packed `[tokens, H, D]`.
            weights: `[B, T, H]` or `[tokens, H]`.
            top_k: How many keys each query selects.
            sorted: Best first. If False, the same keys in ascending order, which is faster.
            **options: Those of `paged_lightning_indexer`, such as `window`, `key_range` and `implementation`.
                With the `tree_mask` of `attend`, a draft selects only itself and the tokens on its branch.

        Returns:
            The scores, and the `indices` that `attend` takes. A failed sequence gets `(-inf, -1)`.
        """
        options |= {"top_k": top_k, "sorted": sorted}
        return layer_calls.select(self._state, _as_name(name), layer, q, weights, options)

    def save_prefix(self, prefix: ArrayLike, sequence: ArrayLike) -> Self:
        """Makes a prefix hold a sequence's pages until `free_prefix`. No token is copied.

        Args:
            prefix: The prefix, which lets go of the pages that it held.
            sequence: The sequence, whose step ends.
        """
        indices = (as_scalar("prefix", prefix), as_scalar("sequence", sequence))
        return type(self)(saved_prefixes.save(self._state, *indices)[0])

    def load_prefix(self, sequence: ArrayLike, prefix: ArrayLike, length: ArrayLike | None = None) -> Self:
        """Replaces a sequence with the tokens of a prefix.

        Args:
            sequence: The sequence, whose step ends.
            prefix: The prefix.
            length: How many of its first tokens to take, by default all. With window layers it may leave
                out only what was `rewindable` at `save_prefix`. Any shorter raises; under `jit` it leaves
                the sequence empty, and not failed.
        """
        indices = (as_scalar("sequence", sequence), as_scalar("prefix", prefix))
        length = None if length is None else as_scalar("length", length)
        return type(self)(saved_prefixes.load(self._state, *indices, length)[0])

    def free_prefix(self, prefix: ArrayLike) -> Self:
        """Empties a prefix. Those of its pages that nothing else holds become free.

        Args:
            prefix: The prefix.
        """
        return type(self)(saved_prefixes.free(self._state, as_scalar("prefix", prefix))[0])


def _as_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; expected a pool's name, as a string")
    return name
