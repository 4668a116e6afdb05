"""The page allocator: reference counts and page tables, as pure functions that run under `jit`.

A sequence of length `n` owns the first `ceil(n / page_size)` entries of its row, and the rest are -1. Only a
`write` with too few rows leaves it more, until the next call here.
`references[p]` counts the entries that hold page `p`; a page with none is free.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.ragged import starts_of
from jaxops._core.sizes import ceil_div
from jaxops._parallel.sharding import variance, vary

State = TypeVar("State")


class Reservation(NamedTuple):
    page_table: Array
    references: Array
    admitted: Array
    taken_pages: Array
    """`[P]`: whether a page was free, and is now in use."""
    old_last_page: Array
    """`[B]`: the page of each sequence's last token."""
    new_last_page: Array
    """`[B]`: the same, or the page to copy it to, if it is shared and the sequence will write into it."""


def trim(page_table: Array, lengths: Array, page_size: int, pages: int) -> tuple[Array, Array]:
    """Drops the entries past each length. Returns the table and its reference counts."""
    entry = jnp.arange(page_table.shape[1], dtype=jnp.int32)[None]
    page_table = jnp.where(entry < ceil_div(lengths, page_size)[:, None], page_table, -1)
    references = jnp.zeros(pages, jnp.int32).at[page_table].add(1, mode="drop", wrap_negative_indices=False)
    return page_table, references


def _without_spare_pages(
    page_table: Array, references: Array, lengths: Array, page_size: int
) -> tuple[Array, Array]:
    """`trim` if there is anything to trim. That is rare, and counting the references again is slow."""
    has_spare = (page_table >= 0).sum(dtype=jnp.int32) > ceil_div(lengths, page_size).sum(dtype=jnp.int32)
    state = (page_table, references)
    varying = variance((state, lengths))
    return lax.cond(
        has_spare,
        lambda: vary(trim(page_table, lengths, page_size, len(references)), varying),
        lambda: vary(state, varying),
    )


def reserve(
    page_table: Array, references: Array, lengths: Array, counts: Array, fits: Array, page_size: int
) -> Reservation:
    """Finds pages for `counts` more tokens in each sequence that `fits`.

    Sequences are served in order, whole or not at all. A refusal does not hold back later sequences.
    """
    page_table, references = _without_spare_pages(page_table, references, lengths, page_size)
    counts = jnp.where(fits, counts, 0)
    owned = ceil_div(lengths, page_size)
    growth = ceil_div(lengths + counts, page_size) - owned
    last_entry = jnp.maximum(owned - 1, 0)
    last_page = jnp.take_along_axis(page_table, last_entry[:, None], 1)[:, 0]
    writes_shared = (counts > 0) & (lengths % page_size > 0) & (references[last_page] > 1)
    is_free = references == 0

    # Whether a last page is still shared depends on who copied it before, so admission is serial. It
    # visits only the sequences that need a page: in decode, one in `page_size`.
    def admit(b: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        references, available, admitted, copies = state
        copy = writes_shared[b] & (references[last_page[b]] > 1)
        need = growth[b] + jnp.int32(copy)
        ok = (need <= available) & (b < len(fits))
        references = references.at[last_page[b]].add(-jnp.int32(ok & copy))
        available -= jnp.where(ok, need, 0)
        return references, available, admitted.at[b].set(ok), copies.at[b].set(ok & copy)

    state: tuple[Array, ...] = (references, is_free.sum(dtype=jnp.int32), fits, jnp.zeros_like(fits))
    references, _, admitted, copies = for_each(writes_shared | (growth > 0), admit, state)

    taken = jnp.where(admitted, growth + jnp.int32(copies), 0)
    free_pages = jnp.nonzero(is_free, size=len(references))[0].astype(jnp.int32)
    nth = jnp.arange(page_table.shape[1], dtype=jnp.int32)[None] - (owned - jnp.int32(copies))[:, None]
    fresh = free_pages.at[starts_of(taken)[:, None] + nth].get(mode="clip")
    page_table = jnp.where((nth >= 0) & (nth < taken[:, None]), fresh, page_table)
    taken_pages = is_free & (jnp.cumsum(is_free, dtype=jnp.int32) <= taken.sum(dtype=jnp.int32))
    references = jnp.where(taken_pages, 1, references)
    new_last_page = jnp.take_along_axis(page_table, last_entry[:, None], 1)[:, 0]
    return Reservation(page_table, references, admitted, taken_pages, last_page, new_last_page)


# Under `vmap`, a loop whose trip count differs between entries copies its state on every trip.
_most = jax.custom_batching.custom_vmap(lambda count: count)
_most.def_vmap(lambda _, __, counts: (_most(counts.max(0, initial=0)), False))


def for_each(selected: Array, body: Callable[[Array, State], State], state: State) -> State:
    """Folds `body` over the indices at which `selected` is true, in order.

    Under `vmap` there may be spare trips, with an index past the end, which must change nothing.
    """
    indices = jnp.nonzero(selected, size=len(selected), fill_value=len(selected))[0]
    state = vary(state, variance(selected))
    return lax.fori_loop(0, _most(selected.sum()), lambda i, state: body(indices[i], state), state)
