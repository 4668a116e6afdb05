"""`PagedKVCache`: the pages of every layer, their table and their allocator, as one immutable pytree."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import further, gathering, storage
from jaxops._caches import layers as layer_calls
from jaxops._caches import prefixes as saved_prefixes
from jaxops._caches.cache import Cache
from jaxops._caches.further import as_name, as_optional_name
from jaxops._caches.groups import Group
from jaxops._caches.page_table import PageTable
from jaxops._caches.requirements import as_scalar
from jaxops._caches.step import Step
from jaxops._caches.storage import LayerSizes
from jaxops._core.pool import Pool
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes, serializable
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.indexer.paged import paged_block_indexer, paged_lightning_indexer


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
        kv_heads: LayerSizes,
        head_dim: LayerSizes,
        page_size: int = 64,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        scale_block: int | None = None,
        wide_channels: int = 0,
        v_head_dim: LayerSizes | None = None,
        latent: bool = False,
        windows: Sequence[int | None] | None = None,
        window_pages: int | None = None,
        prefixes: int = 0,
    ) -> Self:
        """Makes an empty cache, laid out for the default device.

        Args:
            layers: The model's layers.
            pages: The pages of each full layer, which all sequences share. Compressed pools have room for as
                many tokens.
            sequences: `B`, how many sequences the cache holds.
            max_len: The most tokens that a sequence may have.
            kv_heads: `G`, the heads of keys and of values. This and the heads' sizes may each have one entry
                for each layer. A layer with 0 heads stores no keys: it is linear, or attends to another's.
            head_dim: `D`, the size of a key's head.
            page_size: The tokens of a page.
            dtype: The stored type: float32, bfloat16, float16 or fp8, or with `scale_block` int8 or fp8.
            k_scale: For fp8, a scalar, `[G]` or `[layers, G]` above 0. A key is stored as `real / k_scale`.
                If the layers differ in their heads, a scalar or `[layers, 1]`.
            v_scale: The same for values.
            scale_block: With `n`, each `n` channels of each token and head have a float32 scale, which
                `write` finds, in place of those two. A block that holds an infinity or a NaN is NaN as a
                whole.
            wide_channels: With `scale_block`, how many last channels of each stored key and value stay
                bfloat16. `scale_block` must divide the others.
            v_head_dim: The size of a value's head, by default `head_dim`.
            latent: Whether the values are the keys' first `v_head_dim` channels, and so are not stored.
            windows: For each layer, how many positions a query sees, or None for a full layer.
            window_pages: The pages of each window layer. By default every sequence and prefix has enough
                for the widest window and a step of 512 tokens. A step that all of them cannot hold raises.
            prefixes: How many prefixes `save_prefix` can hold.
        """
        storage.check_sizes(layers=layers, pages=pages, sequences=sequences, max_len=max_len)
        storage.check_sizes(page_size=page_size)
        scaling = storage.as_scaling(scale_block, wide_channels, k_scale, v_scale)
        rows = storage.as_rows(layers, dtype, kv_heads, head_dim, v_head_dim, latent, scaling)
        windows = storage.as_windows(windows, layers)
        prefixes = checks.as_static_int("prefixes", prefixes, 0)
        full = {layer: row for layer, row in rows.items() if not windows[layer]}
        sliding = {layer: row for layer, row in rows.items() if windows[layer]}
        widest = max(window or 0 for window in windows)
        if window_pages is None:
            window_pages = storage.default_window_pages(widest, sequences + prefixes, max_len, page_size)
            window_pages = min(window_pages, pages) if full else window_pages  # A full layer runs out first.
        storage.check_sizes(window_pages=window_pages)

        groups = [
            Group(
                storage.stores_of(members, count, page_size),
                PageTable.empty(sequences, max_len, count, page_size, window),
            )
            for members, count, window in [(full, pages, None), (sliding, window_pages, widest)]
            if members
        ]
        step = Step.empty(sequences, max_len, keeps_dropped=False)
        state = storage.empty_state(step, groups, windows, k_scale, v_scale).replace(pages=int(pages))
        return cls(state.replace(prefixes=saved_prefixes.empty(prefixes, state.tables) if prefixes else None))

    @property
    def page_table(self) -> Array:
        """int32 `[B, max_pages]`: the pages of `keys` and `values`, and -1 where there is none."""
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
        table = self._state.window_table
        return (0 if table is None else table.allocator.pages) - self.window_pages_free

    @property
    def window_pages_free(self) -> Array:
        """How many pages of a window layer are not in use; 0 if there is no such layer."""
        table = self._state.window_table
        return jnp.zeros_like(self.pages_free) if table is None else table.allocator.num_free[..., 0]

    @property
    def pool_pages_free(self) -> dict[str, Array]:
        """How many pages of each further pool are not in use, by name."""
        return {name: table.allocator.num_free[..., 0] for name, table in self._pool_tables.items()}

    @property
    def prefix_lengths(self) -> Array:
        """int32 `[prefixes]`: the tokens of each prefix, and 0 for a free one."""
        return self.lengths[..., :0] if self._state.prefixes is None else self._state.prefixes.lengths

    @property
    def prefix_pages(self) -> Array:
        """int32 `[prefixes]`: what freeing each prefix would add to `pages_free`."""
        saved = self._state.prefixes
        return (
            self.lengths[..., :0] if saved is None else saved_prefixes.own_pages(saved, self._state.tables[0])
        )

    @property
    def prefix_failed(self) -> Array:
        """bool `[prefixes]`: whether each was saved from a sequence that had failed, or does not exist."""
        return self.failed[..., :0] if self._state.prefixes is None else self._state.prefixes.failed

    @property
    def pools(self) -> dict[str, Pool]:
        """The storage that `with_pool` added, by name, for the paged operators."""
        return {name: store.keys for name, (_, store) in self._state.further_pools.items()}

    @property
    def pool_scales(self) -> dict[str, Pool]:
        """The scales of each scaled pool, which the paged indexers take as `k_scale`."""
        return {name: x.scales for name, (_, x) in self._state.further_pools.items() if x.scales is not None}

    @property
    def pool_page_tables(self) -> dict[str, Array]:
        """The page table of each of `pools`. One with no `compression` or `window` lies with its layers."""
        return {name: table.pages for name, table in self._pool_tables.items()}

    @property
    def _pool_tables(self) -> dict[str, PageTable]:
        return {name: x.table for name, (x, _) in self._state.further_pools.items() if x.table is not None}

    def with_pool(
        self,
        name: str,
        *,
        heads: int,
        head_dim: int,
        dtype: DTypeLike | None = None,
        scaled: bool = False,
        layers: Iterable[int] | None = None,
        compression: int = 1,
        window: int | None = None,
        pages: int | None = None,
    ) -> Self:
        """Adds a pool of zeros, with a row for each token or group of tokens, such as an indexer's key.

        It is admitted, forked, rewound and saved with its tokens. With `compression` or `window`, add it
        while the cache is empty.

        Args:
            name: What `write_pool`, `select` and `pools` call it.
            heads: The heads of a row.
            head_dim: The size of each.
            dtype: The stored type: by default bfloat16, or `float8_e4m3fn` if `scaled`.
            scaled: Whether it is fp8 with one float32 scale a token, which `write_pool` finds and `select`
                applies.
            layers: The numbers of the layers that have it, by default all.
            compression: With `r`, it holds one *entry* for each whole group of `r` tokens, and never slides.
            window: With `n`, it holds only the step's tokens and the `n` before them, so that a compressor
                can read its unfinished group again. Like a window layer, it limits `rewindable`.
            pages: Its pages of `page_size` rows, if it has `compression` or `window`. By default it has room
                for the tokens of the cache's `pages`, or for each sequence's window and a step of 512 tokens.
        """
        storage.check_sizes(heads=heads, head_dim=head_dim, compression=compression)
        scaled = checks.as_flag("scaled", scaled)
        if dtype is None:
            dtype = jnp.float8_e4m3fn if scaled else jnp.bfloat16
        state = further.add_pool(
            self._state,
            as_name(name),
            storage.Row.of(dtype, heads, head_dim, head_dim, latent=True),
            further.as_layers(layers, self.layers),
            scaled=scaled,
            compression=int(compression),
            window=None if window is None else checks.as_static_int("window", window, 1),
            pages=None if pages is None else checks.as_static_int("pages", pages, 1),
        )
        return type(self)(state)

    @refuses_symbolic_sizes
    def new_entries(self, name: str, size: int) -> tuple[Array, Array]:
        """Lists the entries of a compressed pool that this step completes, in the order of `write_pool`.

        Args:
            name: The pool.
            size: The length of the lists. `sequences + tokens // compression` is enough for a step of that
                many tokens. Too few raises; under `jit`, `write_pool` fails the sequences that are left out.

        Returns:
            Each entry's sequence, and its number in that sequence: int32 `[size]`, padded with -1.
        """
        return gathering.new_entries(self._state, as_name(name), checks.as_static_int("size", size, 0))

    @refuses_symbolic_sizes
    def write_pool(
        self, name: str, layer: ArrayLike, rows: ArrayLike, *, implementation: Implementation | None = None
    ) -> Self:
        """Stores one layer's rows for this step's tokens in a pool from `with_pool`.

        Args:
            name: The pool.
            layer: The layer's number. It may be traced.
            rows: `[B, T, heads, D]` or packed `[tokens, heads, D]`, as in `write`. A compressed pool takes
                `[size, heads, D]` in the order of `new_entries`, or each sequence's as `[B, n, heads, D]`.
            implementation: That of `paged_cache_store`.
        """
        return type(self)(
            layer_calls.write(self._state, as_name(name), layer, {"rows": rows}, implementation)
        )

    @refuses_symbolic_sizes
    def read_pool(self, name: str, layer: ArrayLike, sequences: ArrayLike, positions: ArrayLike) -> Array:
        """Gathers single rows of a pool from `with_pool`.

        Args:
            name: The pool.
            layer: The layer's number. It may be traced, and then gives NaN if it has no such pool.
            sequences: Each row's sequence.
            positions: Its position there, or in a compressed pool its entry. The two broadcast.

        Returns:
            `[..., heads, D]`, in float32 if the pool is scaled. A row that the pool does not hold is zeros.
        """
        return gathering.read_pool(self._state, as_name(name), layer, sequences, positions)

    @refuses_symbolic_sizes
    def select(
        self,
        name: str | None,
        layer: ArrayLike,
        q: ArrayLike,
        weights: ArrayLike,
        *,
        top_k: int = 2048,
        sorted: bool = True,
        **options: Any,
    ) -> tuple[Array, Array]:
        """Runs `paged_lightning_indexer` over a pool for this step's queries, within the layer's window.

        In a pool with `compression=r` it selects entries, and a query at `p` sees those `j < (p + 1) // r`,
        whatever the layer's window.

        Args:
            name: A pool with one head. None stands for the first head of the layer's own keys, unless a mesh
                divides those.
            layer: The layer's number. It may be traced.
            q: The indexer's queries, `[B, T, H, D]` or packed `[tokens, H, D]`.
            weights: `[B, T, H]` or `[tokens, H]`.
            top_k: How many keys each query selects.
            sorted: Best first. If False, the same keys in ascending order, which is faster.
            **options: Those of `paged_lightning_indexer`, such as `keep_last`, `candidates` and `key_range`.
                With the `tree_mask` of `attend`, a draft selects only itself and the tokens on its branch.

        Returns:
            The scores, and the `indices` that `attend` takes. A failed sequence gets `(-inf, -1)`.
        """
        options |= {"weights": weights, "top_k": top_k, "sorted": sorted}
        return layer_calls.select(
            self._state, as_optional_name(name), layer, q, paged_lightning_indexer, options
        )

    @refuses_symbolic_sizes
    def select_blocks(
        self, name: str, layer: ArrayLike, q: ArrayLike, *, block_size: int, top_k: int, **options: Any
    ) -> tuple[Array, Array]:
        """Runs `paged_block_indexer` over a pool for this step's queries, which see what they do in `select`.

        Args:
            name: A pool with one head.
            layer: The layer's number. It may be traced.
            q: `[B, T, G, D]` or packed `[tokens, G, D]`, one index query for each key head.
            block_size: The keys of a block.
            top_k: How many blocks each index query selects.
            **options: Those of `paged_block_indexer`, such as `keep_last` and `implementation`.

        Returns:
            The scores, and the `indices` that `attend` takes with this `block_size`: `[B, T, G, top_k]` or
                `[tokens, G, top_k]`. A failed sequence gets `(-inf, -1)`.
        """
        options |= {"block_size": block_size, "top_k": top_k}
        return layer_calls.select(self._state, as_name(name), layer, q, paged_block_indexer, options)

    def with_state(
        self,
        name: str,
        shape: Iterable[int],
        dtype: DTypeLike,
        *,
        layers: Iterable[int] | None = None,
        by_head: bool = False,
    ) -> Self:
        """Adds one array for each sequence, such as a linear-attention layer's state, to an empty cache.

        It starts at zero, and follows `fork`, `reorder`, `free`, prefixes and snapshots. It cannot go back,
        so `rewindable` is 0.

        Args:
            name: What `state` and `write_state` call it.
            shape: That of one sequence's state in one layer.
            dtype: float32, bfloat16, float16 or int32.
            layers: The numbers of the layers that have it, by default all.
            by_head: Whether its first axis is heads, which `partition_specs` then divides.
        """
        numbers, by_head = further.as_layers(layers, self.layers), checks.as_flag("by_head", by_head)
        return type(self)(further.add_state(self._state, as_name(name), shape, dtype, numbers, by_head))

    def state(self, name: str, layer: ArrayLike) -> Array:
        """Gives one layer's state of every sequence, `[B, *shape]`.

        Args:
            name: The state.
            layer: The layer's number. It may be traced, and then gives NaN if it has no such state.
        """
        return gathering.read_state(self._state, as_name(name), layer)

    def write_state(self, name: str, layer: ArrayLike, value: ArrayLike) -> Self:
        """Replaces one layer's state of the sequences that have tokens in this step.

        Args:
            name: The state.
            layer: The layer's number. It may be traced.
            value: `[B, *shape]`. The rows of the other sequences are ignored.
        """
        return type(self)(gathering.write_state(self._state, as_name(name), layer, value))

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
                the sequence empty, and not failed. With a state it may leave out none.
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
