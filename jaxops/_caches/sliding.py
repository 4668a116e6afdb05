"""Gives back the pages that have slid out of the window, and admits sequences to two pools at once.

A page is *stale* if it ends before the first position that its sequence's next query sees. A sequence gives
its stale pages back when it is admitted with new tokens, in time to reuse them. A refused one keeps them, and
so does an idle one, unless another would be refused for want of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches import allocator
from jaxops._caches.allocator import Needs, Paging
from jaxops._caches.loops import Items, for_items, indices_of, repeat
from jaxops._core.sizes import ceil_div

_STEP_TOKENS = 512
_CHUNK_ENTRIES = 64  # In decode, one sequence in `page_size` has a stale page.


def default_pages(window: int, page_size: int, max_len: int) -> int:
    """The most pages that one sequence's window and a step of `_STEP_TOKENS` can touch."""
    most = ceil_div(page_size - 1 + window - 1 + _STEP_TOKENS, page_size)
    return min(most, ceil_div(max_len, page_size))


def first_needed(lengths: Array, window: int) -> Array:
    """The first position that the next query of a sequence sees."""
    return jnp.maximum(lengths - (window - 1), 0)


def rewindable(lengths: Array, start: Array, window: int) -> Array:
    """How far back a sequence that holds its tokens from `start` can go, and still have a whole window."""
    return jnp.where((start > 0) & (lengths > 0), first_needed(lengths, window) - start, lengths)


def admit(
    pagings: Sequence[Paging], lengths: Array, counts: Array, fits: Array, window: int, page_size: int
) -> tuple[list[Paging], Array]:
    """Says for whom every table has room, and slides the last, which is the window layers'.

    The tables must be trimmed. It takes no page: `allocator.reserve` does, and then finds enough for all
    who were admitted.
    """
    *full, (table, ledger) = pagings
    assert ledger.start is not None
    is_active = fits & (counts > 0)
    is_idle = counts == 0
    counts = jnp.where(is_active, counts, 0)
    needs = [allocator.find_needs(*paging, lengths, counts, page_size) for paging in pagings]
    first, end = ledger.start // page_size, first_needed(lengths, window) // page_size
    stale = _Stale(table, first, jnp.maximum(end - first, 0))
    num_free = jnp.concatenate([paging.ledger.num_free for paging in pagings])

    # Usually there is room for all, even if each copies a shared last page. Then the loop makes no trip.
    most = jnp.stack([x.growth + jnp.int32(x.holders > 1) for x in needs])
    spare = num_free - most.sum(1, dtype=jnp.int32)
    counted = stale.only(is_active & (spare[-1] < 0))
    references, freed = counted.take_off(ledger.references)
    references = counted.put_back(references)
    in_doubt = (spare.at[-1].add(freed) < 0).any() & (most > 0).any(0)

    # The second rehearsal has the stale pages of the idle sequences too. They go only if that admits another.
    def rehearse(trip: Array, state: _Outcomes) -> _Outcomes:
        givers = (is_active & ~in_doubt) | (is_idle & (trip > 0))
        references, admitted = _rehearse(state.references, num_free, needs, stale, givers, in_doubt)
        return _Outcomes(references, jnp.where(trip == 0, admitted, state.without_idle), admitted)

    rehearsals = jnp.where(in_doubt.any(), 1 + jnp.int32(stale.only(is_idle).counts.any()), 0)
    unrehearsed = _Outcomes([*(x.ledger.references for x in full), references], ~in_doubt, ~in_doubt)
    outcomes = repeat(rehearsals, rehearse, unrehearsed, inputs=(pagings, counts, lengths))
    # The barrier orders the reads above before the writes below.
    tables, outcomes = lax.optimization_barrier(([paging.table for paging in pagings], outcomes))
    pagings = [
        Paging(table, dataclasses.replace(paging.ledger, references=references))
        for paging, table, references in zip(pagings, tables, outcomes.references, strict=True)
    ]

    admitted = fits & outcomes.with_idle
    needs_idle = (outcomes.without_idle != outcomes.with_idle).any()
    given = stale.only((is_active & admitted) | (is_idle & needs_idle))
    pagings[-1] = given.give_back(pagings[-1], page_size)
    return lax.optimization_barrier((pagings, admitted))


class _Stale(NamedTuple):
    """Runs of stale entries: `counts` of them from entry `first`, in the table's rows from `first_row`."""

    table: Array
    first: Array
    counts: Array
    first_row: Array | int = 0

    def only(self, selected: Array) -> Self:
        return self._replace(counts=jnp.where(selected, self.counts, 0))

    def of_one(self, b: Array) -> Self:
        return self._replace(first=self.first[b][None], counts=self.counts[b][None], first_row=b)

    def take_off(self, references: Array) -> tuple[Array, Array]:
        """The references without those of these entries, and how many pages that leaves with none."""

        def take_off(items: Items, state: tuple[Array, Array]) -> tuple[Array, Array]:
            references, is_freed = allocator.dereference(state[0], self._pages(items, len(state[0])))
            return references, state[1] + is_freed.sum(dtype=jnp.int32)

        return for_items(self.counts, _CHUNK_ENTRIES, take_off, (references, jnp.zeros_like(self.counts[0])))

    def put_back(self, references: Array) -> Array:
        def put_back(items: Items, references: Array) -> Array:
            return references.at[self._pages(items, len(references))].add(1, mode="drop")

        return for_items(self.counts, _CHUNK_ENTRIES, put_back, references)

    def give_back(self, paging: Paging, page_size: int) -> Paging:
        """Empties these entries, of which there is a run for each row."""

        def drop(items: Items, paging: Paging) -> Paging:
            return allocator.drop_entries(paging, items, self.first[items.run] + items.offset)

        table, ledger = for_items(self.counts, _CHUNK_ENTRIES, drop, paging)
        assert ledger.start is not None
        start = jnp.where(self.counts > 0, (self.first + self.counts) * page_size, ledger.start)
        return Paging(table, dataclasses.replace(ledger, start=start))

    def _pages(self, items: Items, none: int) -> Array:
        pages = self.table[self.first_row + items.run, self.first[items.run] + items.offset]
        return jnp.where(items.live, pages, none)


class _Outcomes(NamedTuple):
    references: list[Array]
    """Each table's. A rehearsal changes them in place, and then restores them."""
    without_idle: Array
    """`[B]`: False for a sequence that finds no room, if the idle ones keep their stale pages."""
    with_idle: Array


class _Rehearsal(NamedTuple):
    references: list[Array]
    available: Array
    """`[tables]`: the pages that are left."""
    copies: Array
    """`[B, tables]`: 1 where a sequence has left its last page for a copy."""
    admitted: Array


def _rehearse(
    references: list[Array], num_free: Array, needs: list[Needs], stale: _Stale, givers: Array, queued: Array
) -> tuple[list[Array], Array]:
    """Serves the `queued` sequences in order, on the counts alone, after the `givers` have slid.

    Gives the references as they were, and False for each sequence that finds no room. A trip visits only
    one sequence's entries, so the whole is linear in their number.
    """
    queue = indices_of(queued)

    def serve(trip: Array, state: _Rehearsal) -> _Rehearsal:
        b = queue[trip]
        is_queued = b < len(queue)
        own = stale.of_one(b).only(is_queued)
        slid, freed = own.take_off(state.references[-1])
        found = [allocator.must_copy(*x, b) for x in zip([*state.references[:-1], slid], needs, strict=True)]
        copies = jnp.stack([copy for _, copy in found])
        left = state.available.at[-1].add(freed) - jnp.stack([x.growth[b] for x in needs]) - copies
        ok = is_queued & (left >= 0).all()
        copies = jnp.where(ok, copies, 0)
        references = [found[i][0].at[x.last_page[b]].add(-copies[i]) for i, x in enumerate(needs)]
        references[-1] = own.only(~ok).put_back(references[-1])
        available = jnp.where(ok, left, state.available)
        return _Rehearsal(references, available, state.copies.at[b].set(copies), state.admitted.at[b].set(ok))

    slid, freed = stale.only(givers).take_off(references[-1])
    no_copies = jnp.zeros((len(queue), len(needs)), jnp.int32)
    start = _Rehearsal([*references[:-1], slid], num_free.at[-1].add(freed), no_copies, ~queued)
    served = repeat(queued.sum(dtype=jnp.int32), serve, start)

    references = [served.references[i].at[x.last_page].add(served.copies[:, i]) for i, x in enumerate(needs)]
    references[-1] = stale.only(givers | (queued & served.admitted)).put_back(references[-1])
    return references, served.admitted
