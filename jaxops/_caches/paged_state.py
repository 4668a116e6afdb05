"""The fields of a `PagedKVCache`, and the steps of `CacheState` on its one or two page tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._caches import allocator, sliding, whole_rows
from jaxops._caches.allocator import Ledger, Paging
from jaxops._caches.clearing import PageCopies, prepare_pages
from jaxops._caches.requirements import Requirements
from jaxops._caches.state import CacheState, Part
from jaxops._core.pool import Pool
from jaxops._core.sizes import ceil_div
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete


class Prefixes(NamedTuple):
    lengths: Array
    failed: Array
    start: Array
    """The position of the oldest token that each holds in the window layers."""
    tables: tuple[Array, ...]
    """`[prefixes, max_pages]` for each of the cache's page tables, whose ledger counts these entries too."""

    @classmethod
    def empty(cls, count: int, max_pages: int, num_tables: int) -> Self:
        tables = tuple(jnp.full((count, max_pages), -1, jnp.int32) for _ in range(num_tables))
        return cls(jnp.zeros(count, jnp.int32), jnp.zeros(count, bool), jnp.zeros(count, jnp.int32), tables)


jax.export.register_namedtuple_serialization(Prefixes, serialized_name="jaxops.Prefixes")


@dataclasses.dataclass(frozen=True, repr=False)
class PagedState(CacheState):
    """Full layers and window layers each have a table. `page_table` is the first that there is."""

    page_table: Array
    """`[B, max_pages]`, -1 past each sequence's pages."""
    pools: dict[str, Pool]
    """The storage added by `with_pool`."""
    pool_scales: dict[str, Pool]
    """For each of those that is scaled, a pool with one float32 a token."""
    _ledger: Ledger
    _window_pools: dict[str, Pool]
    """The keys and values of the window layers, if there are full layers too."""
    _window_paging: Paging | None
    _prefixes: Prefixes | None

    @property
    def page_size(self) -> int:
        return self.keys.layout.page_size

    @property
    def rewindable(self) -> Array:
        start = self._pagings[-1].ledger.start
        return self.lengths if start is None else sliding.rewindable(self.lengths, start, self._widest_window)

    @property
    def _pagings(self) -> list[Paging]:
        first = Paging(self.page_table, self._ledger)
        return [first] if self._window_paging is None else [first, self._window_paging]

    def _with_pagings(self, pagings: Sequence[Paging]) -> Self:
        page_table, ledger = pagings[0]
        second = pagings[1] if len(pagings) > 1 else None
        return dataclasses.replace(self, page_table=page_table, _ledger=ledger, _window_paging=second)

    def _parts(self) -> dict[str, Part]:
        slides = self._ledger.start is not None
        pools = {"window_" * slides + name: part.pool for name, part in super()._parts().items()}
        pools |= {f"pools.{name}": pool for name, pool in self.pools.items()}
        pools |= {f"pool_scales.{name}": pool for name, pool in self.pool_scales.items()}
        parts = {name: Part(pool, slides) for name, pool in pools.items()}
        return parts | {name: Part(pool, slides=True) for name, pool in self._window_pools.items()}

    def _with_pools(self, pools: dict[str, Pool]) -> Self:
        kind = "" if self._ledger.start is None else "window_"
        return dataclasses.replace(
            self,
            keys=pools.get(f"{kind}keys", self.keys),
            values=pools.get(f"{kind}values", self.values),
            pools={name: pools.get(f"pools.{name}", x) for name, x in self.pools.items()},
            pool_scales={name: pools.get(f"pool_scales.{name}", x) for name, x in self.pool_scales.items()},
            _window_pools={name: pools.get(name, x) for name, x in self._window_pools.items()},
        )

    def _as_pages(self, part: Part) -> tuple[Pool, Array]:
        return part.pool, self._pagings[-1 if part.slides else 0].table

    def _reserve(
        self, requirements: Requirements, counts: Array, fits: Array, clear_all: Array
    ) -> tuple[Self, Array, list[PageCopies]]:
        for name, pool in self.pools.items():
            checks.as_written(f"the pool {name!r}", pool)
        pagings = [allocator.trim(*paging, self.lengths, self.page_size) for paging in self._pagings]
        if self.windows:
            window = self._widest_window
            self._require_window_pages(requirements, jnp.where(fits, counts, 0))
            pagings, fits = sliding.admit(pagings, self.lengths, counts, fits, window, self.page_size)
        reserved = [allocator.reserve(*x, self.lengths, counts, fits, self.page_size) for x in pagings]
        admitted = reserved[0].admitted
        grows = admitted & (counts > 0)
        plans = [self._plan_copies(got, grows, clear_all) for got in reserved]
        cache = dataclasses.replace(self, _blank_until=jnp.where(grows, self.max_len, self._blank_until))
        return cache._with_pagings([paging for paging, _ in plans]), admitted, [copies for _, copies in plans]

    def _require_window_pages(self, requirements: Requirements, counts: Array) -> None:
        """A step that no `free` could make room for raises. Under `jit` it is refused like any other."""
        first = sliding.first_needed(self.lengths, self._widest_window) // self.page_size
        needed = jnp.where(counts > 0, ceil_div(self.lengths + counts, self.page_size) - first, 0)
        pages = self._pagings[-1].ledger.pages
        message = (
            f"counts has a step that needs more pages than window_pages, which is {pages}, so it can never "
            "be admitted. Cut it into shorter steps, or create the cache with more window_pages"
        )
        requirements.require(needed <= pages, message, **{"the most that one needs": needed.max()})

    def _plan_copies(
        self, got: allocator.Reservation, grows: Array, clear_all: Array
    ) -> tuple[Paging, PageCopies]:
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
        return Paging(got.page_table, dataclasses.replace(got.ledger, num_blank=num_blank[None])), copies

    def _prepare_rows(self, work: list[PageCopies]) -> Self:
        def prepared(pools: Any, copies: PageCopies) -> Any:
            if all(map(is_concrete, copies)) and copies.is_empty():
                return pools  # An eager call would copy every pool.
            return prepare_pages(pools, copies)

        keys, values, pools, scales = prepared(
            (self.keys, self.values, self.pools, self.pool_scales), work[0]
        )
        window_pools = prepared(self._window_pools, work[1]) if self._window_pools else {}
        return dataclasses.replace(
            self, keys=keys, values=values, pools=pools, pool_scales=scales, _window_pools=window_pools
        )

    def _release(self, cleared: Array) -> Self:
        return self._with_pagings([allocator.trim(*x, self.lengths, self.page_size) for x in self._pagings])

    def _take(self, sources: Array) -> Self:
        copied = [allocator.copy_rows(*paging, sources, self.page_size) for paging in self._pagings]
        return self._with_pagings([allocator.trim(*x, self.lengths, self.page_size) for x in copied])

    def _renew(self, sequence: Array, window_start: Array, length: Array, fits: Array) -> tuple[Self, Array]:
        def span(paging: Paging) -> tuple[Array, Array, int]:
            start = jnp.zeros_like(length) if paging.ledger.start is None else window_start
            return start, length, self.page_size

        cache = self._release(jnp.zeros(self.sequences, bool))  # Of sequences that failed in a `write`.
        for paging in cache._pagings:
            fits &= whole_rows.has_room(paging, sequence, *span(paging))
        sequence = jnp.where(fits, sequence, -1)
        return self._with_pagings([whole_rows.renew(x, sequence, *span(x)) for x in cache._pagings]), fits
