"""Decides which sequences get room for a step's tokens, and takes their pages.

Sequences are served in order or by priority, whole or not at all, and a refusal does not hold back later
ones.

In a table with a window, a page is *stale* if it ends before the first position that its sequence's next
query sees. A sequence gives its stale pages back when it is admitted with new tokens, in time to reuse them.
A refused one keeps them, and so does an idle one, unless another would be refused for want of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches.allocator import add_references, dereference
from jaxops._caches.clearing import PageCopies
from jaxops._caches.loops import Items, for_items, indices_of, repeat
from jaxops._caches.page_table import PageTable, first_needed
from jaxops._core.jax_internals import BARRIERS_OUTLAST_FUSION
from jaxops._core.sizes import ceil_div

Carry = TypeVar("Carry")

_CHUNK_ENTRIES = 64  # In decode, one sequence in `page_size` has a stale page.


class _Claim(NamedTuple):
    """What each sequence's new tokens need of one table, which is trimmed. Each array is `[B]`."""

    table: PageTable
    growth: Array
    """How many further pages."""
    last_page: Array
    holders: Array
    """How many entries hold its last page, or 0 if it will not write into that page."""
    first_stale: Array
    num_stale: Array | None
    """None if no page is to be given back."""

    @classmethod
    def of(cls, table: PageTable, lengths: Array, counts: Array, window: int | None) -> Self:
        growth = ceil_div(lengths + counts, table.page_size) - table.owned
        last_page = table.page_before(table.owned)
        writes_into_it = (counts > 0) & (lengths % table.page_size > 0)
        holders = jnp.where(writes_into_it, table.allocator.references[last_page], 0)
        num_stale = jnp.maximum(first_needed(lengths, window) // table.page_size - table.first_entry, 0)
        return cls(table, growth, last_page, holders, table.first_entry, num_stale if window else None)

    @property
    def most_pages(self) -> Array:
        """The pages that it takes if its last page is still shared when it is served."""
        return self.growth + jnp.int32(self.holders > 1)

    def for_stale_pages(
        self, selected: Array, first: Array | int, body: Callable[[Carry, Array], Carry], carry: Carry
    ) -> Carry:
        """Folds `body` over the stale pages of those `selected` among the sequences from `first`."""
        if self.num_stale is None:
            return carry

        def visit(items: Items, carry: Carry) -> Carry:
            b = first + items.run
            pages = self.table.pages[b, self.first_stale[b] + items.offset]
            return body(carry, jnp.where(items.live, pages, -1))

        counts = jnp.where(selected, lax.dynamic_slice_in_dim(self.num_stale, first, len(selected)), 0)
        return for_items(counts, _CHUNK_ENTRIES, visit, carry)


def reserve(
    table: PageTable, lengths: Array, counts: Array, fits: Array, is_dirty: Array, clear_all: Array
) -> tuple[PageTable, Array, PageCopies]:
    """Takes pages for those that `fit` and find room. Gives who did, and how their pages must be prepared.

    Args:
        is_dirty: `[B]`, whether a last page may hold forgotten tokens after the sequence's own.
        clear_all: Whether a step that has to wipe a page wipes all the free ones that need it.
    """
    claim = _Claim.of(table, lengths, jnp.where(fits, counts, 0), window=None)
    before = table.allocator
    references, _, copied, admitted = _serve(
        [claim], [before.references], before.num_free, fits, queued=claim.most_pages > 0
    )
    grown = table.replace(allocator=before.replace(references=references[0]))
    growth = jnp.where(admitted, claim.growth, 0)
    grown = grown.grow(growth, copied[:, 0])

    # The pages that were taken lie above the stack's new top. Those that are not blank are wiped.
    top, blank = grown.allocator.num_free[0], before.num_blank[0]
    # The old top is the same number, but reading it costs a GPU two more launches.
    wiped_end = top + (growth + copied[:, 0]).sum(dtype=jnp.int32)
    wipes_all = clear_all & (wiped_end > jnp.maximum(top, blank))
    wiped_start = jnp.where(wipes_all, blank, jnp.maximum(top, blank))
    after = grown.allocator.replace(num_blank=jnp.where(wipes_all, top, jnp.minimum(top, blank))[None])

    # Of those who share a page, only the last in order can keep it, so it is copied before it is cut.
    kept = lengths % table.page_size
    target = grown.page_before(table.owned)
    selected = admitted & (counts > 0) & (kept > 0) & ((target != claim.last_page) | is_dirty)
    copies = PageCopies(after.stack, wiped_start, wiped_end, selected, claim.last_page, target, kept)
    return grown.replace(allocator=after), admitted, copies


def admit(
    tables: Sequence[PageTable], lengths: Array, counts: Array, fits: Array, order: Array | None
) -> tuple[list[PageTable], Array]:
    """Slides the tables that have a window, and says which of those that `fit` have room in every table.

    It takes no page. `reserve` does, for one table at a time, and then finds enough for all of them, in
    whichever `order` they were served here.
    """
    if not tables or (len(tables) == 1 and not tables[0].window and order is None):
        return list(tables), fits  # `reserve` can decide alone.
    is_active = fits & (counts > 0)
    is_idle = counts == 0
    claims = [_Claim.of(x, lengths, jnp.where(is_active, counts, 0), x.window) for x in tables]
    num_free = jnp.concatenate([table.allocator.num_free for table in tables])

    # Usually there is room for all, even if each copies a shared last page. Then nothing is rehearsed.
    most = jnp.stack([claim.most_pages for claim in claims])
    spare = num_free - most.sum(1, dtype=jnp.int32)
    counted = is_active & (spare < 0).any()
    references, spare = _take_off(claims, [table.allocator.references for table in tables], spare, counted)
    references = _put_back(claims, references, counted)
    in_doubt = (spare < 0).any() & (most > 0).any(0)

    # A rehearsal changes the references in place, and then restores them. The second one has the stale pages
    # of the idle sequences too. Those go only if that admits another.
    def rehearse(trip: Array, state: _Outcomes) -> _Outcomes:
        givers = (is_active & ~in_doubt) | (is_idle & (trip > 0))
        slid, available = _take_off(claims, state.references, num_free, givers)
        left, _, copies, admitted = _serve(claims, slid, available, fits, in_doubt, order)
        references = [add_references(left[i], x.last_page, copies[:, i]) for i, x in enumerate(claims)]
        references = _put_back(claims, references, givers | (in_doubt & admitted))
        return _Outcomes(references, jnp.where(trip == 0, admitted, state.without_idle), admitted)

    has_stale = sum(claim.num_stale for claim in claims if claim.num_stale is not None) > 0
    rehearsals = jnp.where(in_doubt.any(), 1 + jnp.int32((is_idle & has_stale).any()), 0)
    unrehearsed = _Outcomes(references, fits, fits)
    outcomes = repeat(rehearsals, rehearse, unrehearsed, inputs=(tables, counts, lengths))
    # The barrier orders the reads above before the writes below.
    entries, outcomes = lax.optimization_barrier(([table.pages for table in tables], outcomes))

    admitted = outcomes.with_idle
    givers = (is_active & admitted) | (is_idle & (outcomes.without_idle != outcomes.with_idle).any())
    slid = []
    for claim, pages, restored in zip(claims, entries, outcomes.references, strict=True):
        table = claim.table.replace(pages=pages, allocator=claim.table.allocator.replace(references=restored))
        if claim.num_stale is not None:
            table = table.slide(jnp.where(givers, claim.num_stale, 0), _CHUNK_ENTRIES)
        slid.append(table)
    return lax.optimization_barrier((slid, admitted))


class _Outcomes(NamedTuple):
    references: list[Array]
    without_idle: Array
    """`[B]`: who is admitted if the idle ones keep their stale pages."""
    with_idle: Array


class _Served(NamedTuple):
    references: list[Array]
    """Each table's, once the admitted have left their stale pages, and the last pages that they copy."""
    available: Array
    """`[tables]`: the pages that are left."""
    copies: Array
    """`[B, tables]`: 1 where a sequence leaves its last page for a copy."""
    admitted: Array


def _serve(
    claims: list[_Claim],
    references: list[Array],
    available: Array,
    fits: Array,
    queued: Array,
    order: Array | None = None,
) -> _Served:
    """Admits those that `fit`, if they are not `queued` or find room. In decode, one in `page_size` queues.

    Whether a last page is still shared depends on who copied it before, so this is serial. A trip visits
    only one sequence's entries, so the whole is linear in their number.
    """
    queue = indices_of(queued if order is None else queued[order])
    if order is not None:
        queue = order.at[queue].get(mode="fill", fill_value=len(order))

    def serve(trip: Array, state: _Served) -> _Served:
        b = queue[trip]
        is_queued = b < len(queue)
        slid, left = _take_off(claims, state.references, state.available, is_queued[None], b)

        def find_shared() -> Array:
            return jnp.stack(
                [(x.holders[b] > 0) & (slid[i][x.last_page[b]] > 1) for i, x in enumerate(claims)]
            )

        is_shared = (
            find_shared()
            if BARRIERS_OUTLAST_FUSION
            else lax.cond(is_queued, find_shared, lambda: find_shared() & False)
        )
        # The barrier orders those reads before the writes below. Otherwise XLA copies the references.
        slid, copies = lax.optimization_barrier((slid, jnp.int32(is_shared)))
        left -= jnp.stack([x.growth[b] for x in claims]) + copies
        ok = is_queued & (left >= 0).all()
        copies = jnp.where(ok, copies, 0)
        references = [add_references(slid[i], x.last_page[b], -copies[i]) for i, x in enumerate(claims)]
        references = _put_back(claims, references, (is_queued & ~ok)[None], b)
        available = jnp.where(ok, left, state.available)
        return _Served(references, available, state.copies.at[b].set(copies), state.admitted.at[b].set(ok))

    no_copies = jnp.zeros((len(queue), len(claims)), jnp.int32)
    return repeat(queued.sum(dtype=jnp.int32), serve, _Served(references, available, no_copies, fits))


def _take_off(
    claims: list[_Claim], references: list[Array], available: Array, selected: Array, first: Array | int = 0
) -> tuple[list[Array], Array]:
    """Each table's references and available pages, once the `selected` have left their stale pages."""

    def take_off(table: int, carry: tuple[Array, Array], pages: Array) -> tuple[Array, Array]:
        references, is_freed = dereference(carry[0], pages)
        return references, carry[1].at[table].add(is_freed.sum(dtype=jnp.int32))

    references = list(references)
    for i, claim in enumerate(claims):
        body = functools.partial(take_off, i)
        references[i], available = claim.for_stale_pages(selected, first, body, (references[i], available))
    return references, available


def _put_back(
    claims: list[_Claim], references: list[Array], selected: Array, first: Array | int = 0
) -> list[Array]:
    """Undoes `_take_off`."""
    return [x.for_stale_pages(selected, first, add_references, references[i]) for i, x in enumerate(claims)]
