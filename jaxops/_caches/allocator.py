"""The page allocator: a page table and its ledger, as pure functions that run under `jit`.

A sequence of length `n` owns the first `ceil(n / page_size)` entries of its row, and the rest are -1. Only a
`write` that fails it leaves it more, until the next call here. In the table of window layers, the entries
before the ledger's `start` are -1 too.

No function passes over the whole table or over all pages. Each visits the entries that change, a chunk at a
time, so a step costs the same whatever the table's width and the pool's size.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches.loops import Items, for_items, indices_of, repeat
from jaxops._core.sizes import ceil_div
from jaxops._dispatch.export import serializable

_CHUNK_ENTRIES = 256
_CHUNK_COLUMNS = 32


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ledger:
    """Its counts are `[1]`, so that a sharding which fits the other arrays fits them too."""

    owned: Array
    """`[B]`: how many entries of each row hold a page."""
    references: Array
    """`[P]`: how many entries hold each page."""
    free_pages: Array
    """`[P]`: a stack, whose first `num_free` entries are the pages that no entry holds."""
    num_free: Array
    num_blank: Array
    """How many pages at the bottom of the stack are known to be zero."""
    start: Array | None = None
    """`[B]`, for window layers: the position of the oldest token that each row still holds."""

    @classmethod
    def empty(cls, sequences: int, pages: int, slides: bool = False) -> Self:
        return cls(
            owned=jnp.zeros(sequences, jnp.int32),
            references=jnp.zeros(pages, jnp.int32),
            free_pages=jnp.arange(pages - 1, -1, -1, dtype=jnp.int32),
            num_free=jnp.full(1, pages, jnp.int32),
            num_blank=jnp.full(1, pages, jnp.int32),
            start=jnp.zeros(sequences, jnp.int32) if slides else None,
        )

    @property
    def pages(self) -> int:
        return len(self.references)


class Paging(NamedTuple):
    """A page table with its ledger. Full layers have one, and window layers another."""

    table: Array
    ledger: Ledger


class Needs(NamedTuple):
    """What each sequence's new tokens need of a table."""

    growth: Array
    """How many further pages."""
    last_entry: Array
    last_page: Array
    holders: Array
    """How many entries hold its last page, or 0 if it will not write into that page."""


jax.export.register_namedtuple_serialization(Paging, serialized_name="jaxops.Paging")


class Reservation(NamedTuple):
    page_table: Array
    ledger: Ledger
    admitted: Array
    num_taken: Array
    """The pages that were taken lie on the ledger's stack still, just above its top."""
    old_last_page: Array
    """`[B]`: the page of each sequence's last token."""
    new_last_page: Array
    """`[B]`: the same, or the page to copy it to, if it is shared and the sequence will write into it."""


def trim(page_table: Array, ledger: Ledger, lengths: Array, page_size: int) -> Paging:
    """Drops the entries past each length."""
    kept = ceil_div(lengths, page_size)

    def drop(items: Items, paging: Paging) -> Paging:
        # The last entry goes first, so that the pages come off the stack in their old order.
        return drop_entries(paging, items, paging.ledger.owned[items.run] - 1 - items.offset)

    lowest = kept if ledger.start is None else jnp.maximum(kept, ledger.start // page_size)
    page_table, ledger = for_items(ledger.owned - lowest, chunk(page_table), drop, Paging(page_table, ledger))
    start = None if ledger.start is None else jnp.where(lengths > 0, ledger.start, 0)
    return Paging(page_table, dataclasses.replace(ledger, owned=kept, start=start))


def drop_entries(paging: Paging, items: Items, entries: Array) -> Paging:
    """Empties one entry for each live item, in the row of its run, and lets go of the page."""
    table, ledger = paging
    entries = jnp.where(items.live, entries, table.shape[1])
    pages = table.at[items.run, entries].get(mode="fill", fill_value=ledger.pages)
    # Taking the -1 from `pages` orders the read before the write. Otherwise XLA copies the table.
    table = table.at[items.run, entries].set(jnp.minimum(pages, -1), mode="drop")
    return Paging(table, let_go(ledger, pages))


def copy_rows(page_table: Array, ledger: Ledger, sources: Array, page_size: int) -> Paging:
    """Makes row `b` hold the pages that row `sources[b]` held."""
    is_replaced = sources != jnp.arange(len(sources), dtype=jnp.int32)
    gained = jnp.where(is_replaced, ledger.owned[sources], 0)
    lost = jnp.where(is_replaced, ledger.owned, 0)
    # Under `vmap` this is sharded as the table is, which the gather below needs. `sources` may not be.
    donors = jnp.where(gained > 0, sources, 0)

    def held(end: Array, rows: Array | slice) -> Array:
        return end if ledger.start is None else jnp.maximum(end - ledger.start[rows] // page_size, 0)

    def hold(items: Items, ledger: Ledger) -> Ledger:
        donor = donors[items.run]
        entry = items.offset if ledger.start is None else ledger.start[donor] // page_size + items.offset
        pages = jnp.where(items.live, page_table[donor, entry], ledger.pages)
        return dataclasses.replace(ledger, references=ledger.references.at[pages].add(1, mode="drop"))

    def drop(items: Items, ledger: Ledger) -> Ledger:
        pages = page_table[items.run, lost[items.run] - 1 - items.offset]
        return let_go(ledger, jnp.where(items.live, pages, ledger.pages))

    ledger = for_items(held(gained, donors), chunk(page_table), hold, ledger)
    ledger = for_items(held(lost, slice(None)), chunk(page_table), drop, ledger)

    # Rows may swap, so all of them move together, a few columns at a time.
    columns = min(_CHUNK_COLUMNS, page_table.shape[1])

    def move(trip: Array, table: Array) -> Array:
        first = jnp.minimum(trip * columns, table.shape[1] - columns)
        old = lax.dynamic_slice_in_dim(table, first, columns, 1)
        has_moved = first + jnp.arange(columns, dtype=jnp.int32)[None] < trip * columns
        return lax.dynamic_update_slice_in_dim(table, jnp.where(has_moved, old, old[sources]), first, 1)

    # The barrier orders the reads above before these writes.
    moved, ledger = lax.optimization_barrier((page_table, ledger))
    moved = repeat(ceil_div(jnp.maximum(gained, lost).max(), columns), move, moved)
    start = None if ledger.start is None else ledger.start[sources]
    return Paging(moved, dataclasses.replace(ledger, owned=ledger.owned[sources], start=start))


def find_needs(page_table: Array, ledger: Ledger, lengths: Array, counts: Array, page_size: int) -> Needs:
    """The table must be trimmed to `lengths`."""
    growth = ceil_div(lengths + counts, page_size) - ledger.owned
    last_entry = jnp.maximum(ledger.owned - 1, 0)[:, None]
    last_page = jnp.take_along_axis(page_table, last_entry, 1)[:, 0]
    holders = jnp.where((counts > 0) & (lengths % page_size > 0), ledger.references[last_page], 0)
    return Needs(growth, last_entry, last_page, holders)


def reserve(
    page_table: Array, ledger: Ledger, lengths: Array, counts: Array, fits: Array, page_size: int
) -> Reservation:
    """Finds pages for `counts` more tokens in each sequence that `fits`.

    Sequences are served in order, whole or not at all. A refusal does not hold back later sequences.
    The table must be trimmed to `lengths`.
    """
    counts = jnp.where(fits, counts, 0)
    needs = find_needs(page_table, ledger, lengths, counts, page_size)
    references, admitted, copies = _admit(ledger, fits, needs)

    growth = jnp.where(admitted, needs.growth, 0)
    taken = growth + copies
    first_entry = ledger.owned - copies

    def take(items: Items, state: tuple[Array, Array]) -> tuple[Array, Array]:
        page_table, references = state
        pages = jnp.where(items.live, ledger.free_pages[ledger.num_free[0] - 1 - items.number], ledger.pages)
        entry = jnp.where(items.live, first_entry[items.run] + items.offset, page_table.shape[1])
        return page_table.at[items.run, entry].set(pages, mode="drop"), references.at[pages].set(
            1, mode="drop"
        )

    page_table, references = for_items(taken, chunk(page_table), take, (page_table, references))
    num_taken = taken.sum(dtype=jnp.int32)
    ledger = dataclasses.replace(
        ledger, owned=ledger.owned + growth, references=references, num_free=ledger.num_free - num_taken
    )
    new_last_page = jnp.take_along_axis(page_table, needs.last_entry, 1)[:, 0]
    return Reservation(page_table, ledger, admitted, num_taken, needs.last_page, new_last_page)


def _admit(ledger: Ledger, fits: Array, needs: Needs) -> tuple[Array, Array, Array]:
    """The references once each copier has left its last page; who is admitted; and who copies, as 0 or 1.

    Whether a last page is still shared depends on who copied it before, so admission is serial. It visits
    only the sequences that need a page: in decode, one in `page_size`.
    """
    needs_pages = (needs.holders > 1) | (needs.growth > 0)
    sequences = indices_of(needs_pages)

    def admit(trip: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        references, available, admitted, copies = state
        b = sequences[trip]
        references, copy = must_copy(references, needs, b)
        ok = (needs.growth[b] + copy <= available) & (b < len(fits))
        copy = jnp.where(ok, copy, 0)
        references = references.at[needs.last_page[b]].add(-copy)
        available -= jnp.where(ok, needs.growth[b] + copy, 0)
        return references, available, admitted.at[b].set(ok), copies.at[b].set(copy)

    state: tuple[Array, ...] = (ledger.references, ledger.num_free[0], fits, jnp.zeros_like(needs.growth))
    references, _, admitted, copies = repeat(needs_pages.sum(dtype=jnp.int32), admit, state)
    return references, admitted, copies


def must_copy(references: Array, needs: Needs, b: Array) -> tuple[Array, Array]:
    """The same `references`, and 1 if sequence `b` will write into a last page that they show as shared."""
    copy = jnp.int32((needs.holders[b] > 0) & (references[needs.last_page[b]] > 1))
    # The barrier orders this read before the caller's write. Otherwise XLA copies the references.
    return lax.optimization_barrier((references, copy))


def let_go(ledger: Ledger, pages: Array, distinct: bool = False) -> Ledger:
    """Takes a reference off each of `pages`, and stacks those left with none. The id `P` is skipped."""
    references, is_freed = dereference(ledger.references, pages, distinct)
    place = jnp.where(is_freed, ledger.num_free[0] + jnp.cumsum(is_freed, dtype=jnp.int32) - 1, ledger.pages)
    return dataclasses.replace(
        ledger,
        references=references,
        free_pages=ledger.free_pages.at[place].set(pages, mode="drop"),
        num_free=ledger.num_free + is_freed.sum(dtype=jnp.int32),
    )


def dereference(references: Array, pages: Array, distinct: bool = False) -> tuple[Array, Array]:
    """The counts with one less for each of `pages`, and a mark on each page that is left with none, once."""
    references = references.at[pages].add(-1, mode="drop")
    is_freed = references.at[pages].get(mode="fill", fill_value=1) == 0
    if distinct:
        return references, is_freed
    is_repeat = jnp.tril(pages[:, None] == pages[None], -1).any(1)
    return references, is_freed & ~is_repeat


def chunk(page_table: Array) -> int:
    return min(_CHUNK_ENTRIES, page_table.size)
