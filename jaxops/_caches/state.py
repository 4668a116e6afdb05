"""All that a cache holds."""

import functools
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._caches.groups import Group, Store
from jaxops._caches.node import Node, static
from jaxops._caches.page_table import PageTable, rewindable
from jaxops._caches.step import Step
from jaxops._core.pool import Pool, is_pool

Windows = tuple[int | None, ...]


class Prefixes(Node):
    """Sequences that hold pages and take no part in steps."""

    lengths: Array
    failed: Array
    pages: tuple[Array, ...]
    """`[prefixes, max_pages]` for each of the cache's tables, whose allocator counts these entries too."""
    starts: tuple[Array, ...]
    """For each table, the position of the oldest token that each prefix holds."""


class State(Node):
    step: Step
    groups: tuple[Group, ...]
    """The full layers' comes first, if there are any, and then the window layers'."""
    prefixes: Prefixes | None
    k_scale: Array | None
    v_scale: Array | None
    windows: Windows = static()
    """Each layer's window, or None for a full layer."""
    pages: int = static(default=0)
    """The `pages` of a `PagedKVCache`. They size its further pools even if no layer is full."""

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def window_table(self) -> PageTable | None:
        """The window layers'."""
        return next((x.table for x in self.groups if x.kind == "layers" and x.window), None)

    @property
    def widest_window(self) -> int | None:
        return None if self.window_table is None else self.window_table.window

    @property
    def main_store(self) -> Store:
        """The keys and values of the first group's first layer, and of the layers that are like it."""
        return self.groups[0].stores[0]

    @property
    def stores(self) -> list[tuple[Group, Store]]:
        return [(group, store) for group in self.groups for store in group.stores]

    @property
    def attention_stores(self) -> list[Store]:
        return [store for _, store in self.stores if store.name is None]

    @property
    def further_pools(self) -> dict[str, tuple[Group, Store]]:
        return self._named_stores("layers", "pools")

    @property
    def states(self) -> dict[str, tuple[Group, Store]]:
        return self._named_stores("states")

    def _named_stores(self, *kinds: str) -> dict[str, tuple[Group, Store]]:
        return {x.name: (group, x) for group, x in self.stores if x.name is not None and group.kind in kinds}

    def find(self, what: Literal["pool", "state"], name: str) -> tuple[Group, Store]:
        """The further pool, or the state, of this name."""
        known = self.states if what == "state" else self.further_pools
        if name not in known:
            raise ValueError(f"name is {name!r}, but the {what}s added by with_{what} are {list(known)}")
        return known[name]

    @property
    def scale_heads(self) -> int:
        """The second axis of `k_scale`: 1 if the layers differ in their heads."""
        heads = {store.keys.heads for store in self.attention_stores}
        return heads.pop() if len({store.shape[0] for store in self.attention_stores}) == 1 else 1

    @property
    def pools(self) -> list[Pool]:
        return [pool for _, store in self.stores for pool in store.pools]

    @property
    def tables(self) -> list[PageTable]:
        return [group.table for group in self.groups if group.table is not None]

    @property
    def rewindable(self) -> Array:
        return self.rewindable_from(self.step.lengths, [table.start for table in self.tables])

    def rewindable_from(self, lengths: Array, starts: Sequence[Array | None]) -> Array:
        """How far back sequences can go that hold their tokens from these `starts`, one for each table."""
        if self.states:
            return 0 * lengths
        pairs = zip(self.tables, starts, strict=True)
        limits = [
            rewindable(lengths, start, x.window) for x, start in pairs if x.window and start is not None
        ]
        return functools.reduce(jnp.minimum, limits or [lengths])

    def with_pools(self, pools: Iterable[Pool]) -> Self:
        """Replaces each of `self.pools`."""
        given = iter(pools)
        return jax.tree.map(lambda x: next(given) if is_pool(x) else x, self, is_leaf=is_pool)

    def with_store(self, new: Store) -> Self:
        """Replaces the store that has the same name and layers."""

        def swap(old: Store) -> Store:
            return new if (old.name, old.layers) == (new.name, new.layers) else old

        return self.replace(groups=tuple(x.replace(stores=tuple(map(swap, x.stores))) for x in self.groups))

    def with_tables(self, tables: Iterable[PageTable]) -> Self:
        """Replaces each of `self.tables`."""
        given = iter(tables)
        groups = (x if x.table is None else x.replace(table=next(given)) for x in self.groups)
        return self.replace(groups=tuple(groups))

    def trimmed_to(self, step: Step) -> Self:
        """The state with another step, and without the pages past its lengths."""
        return self.replace(step=step).with_tables(table.trim(step.lengths) for table in self.tables)
