"""A page table with its allocator, and the changes to both, which run under `jit`.

A sequence of length `n` owns the first `ceil(n / page_size)` entries of its row, and the rest are -1. Only a
`write` that fails it leaves it more, until the table is next trimmed. In a table with a window, the entries
before `start` are -1 too.

No change passes over the whole table or over all pages. Each visits the entries that it changes, a chunk at
a time, so a step costs the same whatever the table's width and the pool's size.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches.allocator import Allocator, add_references, has_references
from jaxops._caches.loops import Items, for_items, is_index, repeat
from jaxops._caches.node import Node, static
from jaxops._core.sizes import ceil_div

_CHUNK_ENTRIES = 256
_CHUNK_COLUMNS = 32


class PageTable(Node):
    pages: Array
    """`[B, max_pages]`, as the paged operators take it."""
    owned: Array
    """`[B]`: the entry after each row's last page."""
    start: Array | None
    """`[B]`, with a window: the position of the oldest token that each row still holds."""
    allocator: Allocator
    page_size: int = static()
    window: int | None = static()
    """How many positions a query sees, or None if no page is ever given back for its age."""

    @classmethod
    def empty(cls, sequences: int, max_len: int, pages: int, page_size: int, window: int | None) -> Self:
        return cls(
            pages=jnp.full((sequences, ceil_div(max_len, page_size)), -1, jnp.int32),
            owned=jnp.zeros(sequences, jnp.int32),
            start=jnp.zeros(sequences, jnp.int32) if window else None,
            allocator=Allocator.empty(pages),
            page_size=page_size,
            window=window,
        )

    @property
    def first_entry(self) -> Array:
        """`[B]`: the entry of each row's first page."""
        return jnp.zeros_like(self.owned) if self.start is None else self.start // self.page_size

    def page_before(self, entries: Array) -> Array:
        return jnp.take_along_axis(self.pages, jnp.maximum(entries - 1, 0)[:, None], 1)[:, 0]

    def grow(self, growth: Array, copies: Array) -> Self:
        """Gives each row `growth` more pages, and a new last page too if its entry of `copies` is 1."""
        taken = growth + copies
        first = self.owned - copies

        def take(items: Items, state: tuple[Array, Array]) -> tuple[Array, Array]:
            table, references = state
            pages = jnp.where(items.live, self.allocator.peek(items.number), -1)
            entries = jnp.where(items.live, first[items.run] + items.offset, table.shape[1])
            return table.at[items.run, entries].set(pages, mode="drop"), add_references(references, pages)

        table, references = for_items(taken, self._chunk, take, (self.pages, self.allocator.references))
        allocator = self.allocator.replace(references=references).pop(taken.sum(dtype=jnp.int32))
        return self.replace(pages=table, owned=self.owned + growth, allocator=allocator)

    def trim(self, lengths: Array) -> Self:
        """Drops the entries past each length."""
        kept = ceil_div(lengths, self.page_size)
        table = self._drop(self.owned, self.owned - jnp.maximum(kept, self.first_entry), self._chunk)
        start = None if self.start is None else jnp.where(lengths > 0, self.start, 0)
        return table.replace(owned=kept, start=start)

    def slide(self, counts: Array, chunk: int) -> Self:
        """Drops the first `counts` pages of each row."""
        assert self.start is not None
        end = self.first_entry + counts
        return self._drop(end, counts, chunk).replace(start=jnp.maximum(end * self.page_size, self.start))

    def copy_rows(self, sources: Array) -> Self:
        """Makes row `b` hold the pages that row `sources[b]` held."""
        is_replaced = sources != jnp.arange(len(sources), dtype=jnp.int32)
        held = self.owned - self.first_entry
        gained = jnp.where(is_replaced, held[sources], 0)
        # Under `vmap` this is sharded as the table is, which the gather below needs. `sources` may not be.
        donors = jnp.where(gained > 0, sources, 0)

        def from_the_end(rows: Array, items: Items) -> Array:
            return jnp.where(items.live, self.pages[rows, self.owned[rows] - 1 - items.offset], -1)

        def hold(items: Items, references: Array) -> Array:
            return add_references(references, from_the_end(donors[items.run], items))

        def let_go(items: Items, allocator: Allocator) -> Allocator:
            return allocator.let_go(from_the_end(items.run, items))

        references = for_items(gained, self._chunk, hold, self.allocator.references)
        allocator = self.allocator.replace(references=references)
        allocator = for_items(jnp.where(is_replaced, held, 0), self._chunk, let_go, allocator)

        # Rows may swap, so all of them move together, a few columns at a time.
        columns = min(_CHUNK_COLUMNS, self.pages.shape[1])

        def move(trip: Array, table: Array) -> Array:
            first = jnp.minimum(trip * columns, table.shape[1] - columns)
            old = lax.dynamic_slice_in_dim(table, first, columns, 1)
            has_moved = first + jnp.arange(columns, dtype=jnp.int32)[None] < trip * columns
            return lax.dynamic_update_slice_in_dim(table, jnp.where(has_moved, old, old[sources]), first, 1)

        # The barrier orders the reads above before these writes.
        table, allocator = lax.optimization_barrier((self.pages, allocator))
        widest = jnp.where(is_replaced, jnp.maximum(self.owned, self.owned[sources]), 0).max()
        table = repeat(ceil_div(widest, columns), move, table)
        start = None if self.start is None else self.start[sources]
        return self.replace(pages=table, owned=self.owned[sources], start=start, allocator=allocator)

    def assign(self, sequence: Array, pages: Array, start: Array, end: Array) -> Self:
        """Gives a sequence those of a row of `pages` that cover the positions from `start` up to `end`."""
        owned = ceil_div(end, self.page_size)
        pages = jnp.where(jnp.arange(len(pages), dtype=jnp.int32) < owned, pages, -1)
        table, allocator = replace_row(self.pages, self.allocator, sequence, pages)
        is_given = is_index(sequence, len(table))
        return self.replace(
            pages=table,
            owned=jnp.where(is_given, owned, self.owned),
            start=None if self.start is None else jnp.where(is_given, start, self.start),
            allocator=allocator,
        )

    def can_renew(self, sequence: Array, start: Array, end: Array) -> Array:
        """Whether `renew` would find its pages, counting those that only this sequence holds."""
        own = has_references(self.allocator.references, self.pages[sequence], 1).sum(dtype=jnp.int32)
        return self.pages_between(start, end) <= self.allocator.num_free[0] + own

    def renew(self, sequence: Array, start: Array, end: Array) -> Self:
        """Swaps a sequence's pages for free ones that cover `[start, end)`. A `sequence` of -1 is skipped."""
        depths = jnp.arange(self.pages.shape[1], dtype=jnp.int32) - start // self.page_size
        table, allocator = replace_row(self.pages, self.allocator, sequence, jnp.full_like(depths, -1))
        pages = jnp.where(depths >= 0, allocator.peek(depths), -1)
        allocator = allocator.pop(jnp.where(sequence >= 0, self.pages_between(start, end), 0))
        return self.replace(pages=table, allocator=allocator).assign(sequence, pages, start, end)

    def pages_between(self, start: Array, end: Array) -> Array:
        """How many pages the positions `[start, end)` touch."""
        return ceil_div(end, self.page_size) - start // self.page_size

    @property
    def _chunk(self) -> int:
        return min(_CHUNK_ENTRIES, self.pages.size)

    def _drop(self, end: Array, counts: Array, chunk: int) -> Self:
        """Empties the `counts` entries before `end` in each row, and lets go of their pages."""

        def drop(items: Items, state: tuple[Array, Allocator]) -> tuple[Array, Allocator]:
            table, allocator = state
            # The last entry goes first, so that the pages come off the stack in their old order.
            entries = jnp.where(items.live, end[items.run] - 1 - items.offset, table.shape[1])
            pages = table.at[items.run, entries].get(mode="fill", fill_value=-1)
            # Taking the -1 from `pages` orders the read before the write. Otherwise XLA copies the table.
            table = table.at[items.run, entries].set(jnp.minimum(pages, -1), mode="drop")
            return table, allocator.let_go(pages)

        table, allocator = for_items(counts, chunk, drop, (self.pages, self.allocator))
        return self.replace(pages=table, allocator=allocator)


def replace_row(rows: Array, allocator: Allocator, row: Array, pages: Array) -> tuple[Array, Allocator]:
    """Makes one row of a table or of the prefixes hold `pages`. A `row` of -1 changes nothing."""
    old = rows[row]
    new = jnp.where(row >= 0, pages, old)
    allocator = allocator.replace(references=add_references(allocator.references, new))
    allocator = allocator.let_go(old[::-1], distinct=True)
    rows, new, allocator = lax.optimization_barrier((rows, new, allocator))  # The row is read, then written.
    return rows.at[row].set(new), allocator


def first_needed(lengths: Array, window: int | None) -> Array:
    """The first position that the next query of a sequence sees."""
    return jnp.maximum(lengths - (window - 1), 0) if window else jnp.zeros_like(lengths)


def rewindable(lengths: Array, start: Array, window: int | None) -> Array:
    """How far back a sequence that holds its tokens from `start` can go, and still have a whole window."""
    return jnp.where((start > 0) & (lengths > 0), first_needed(lengths, window) - start, lengths)
