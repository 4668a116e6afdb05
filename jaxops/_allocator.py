"""The page allocator: reference counts and page tables, as pure functions that run under `jit`.

A sequence of length `n` owns the first `ceil(n / page_size)` entries of its row, and the rest are -1.
`references[p]` counts the entries that hold page `p`; a page with none is free.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._ragged import starts_of
from jaxops._sharding import variance, vary
from jaxops._sizes import ceil_div

State = TypeVar("State")


class Reservation(NamedTuple):
    page_table: Array
    references: Array
    admitted: Array
    copy_from: Array
    """`[B]`: the shared last page that a sequence must copy before it writes, or -1."""
    copy_to: Array


def trim(page_table: Array, lengths: Array, page_size: int, pages: int) -> tuple[Array, Array]:
    """Drops the entries past each length. Returns the table and its reference counts."""
    entry = jnp.arange(page_table.shape[1], dtype=jnp.int32)[None]
    page_table = jnp.where(entry < ceil_div(lengths, page_size)[:, None], page_table, -1)
    references = jnp.zeros(pages, jnp.int32).at[page_table].add(1, mode="drop", wrap_negative_indices=False)
    return page_table, references


def reserve(
    page_table: Array, references: Array, lengths: Array, counts: Array, fits: Array, page_size: int
) -> Reservation:
    """Finds pages for `counts` more tokens in each sequence that `fits`.

    Sequences are served in order, whole or not at all. A refusal does not hold back later sequences.
    """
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
    references, _, admitted, copies = _for_each(writes_shared | (growth > 0), admit, state)

    taken = jnp.where(admitted, growth + jnp.int32(copies), 0)
    free_pages = jnp.nonzero(is_free, size=len(references))[0].astype(jnp.int32)
    nth = jnp.arange(page_table.shape[1], dtype=jnp.int32)[None] - (owned - jnp.int32(copies))[:, None]
    fresh = free_pages.at[starts_of(taken)[:, None] + nth].get(mode="clip")
    page_table = jnp.where((nth >= 0) & (nth < taken[:, None]), fresh, page_table)
    references = jnp.where(
        is_free & (jnp.cumsum(is_free, dtype=jnp.int32) <= taken.sum(dtype=jnp.int32)), 1, references
    )
    copy_to = jnp.take_along_axis(page_table, last_entry[:, None], 1)[:, 0]
    return Reservation(page_table, references, admitted, jnp.where(copies, last_page, -1), copy_to)


@jax.jit
def copy_pages(pools: State, copy_from: Array, copy_to: Array) -> State:
    """Carries out a reservation's copies, in place, on a pytree of `[layers, pages, ...]` arrays."""
    selected = copy_from >= 0
    source = jnp.where(selected, copy_from, copy_to)  # A spare trip repeats the last entry.

    def copy(b: Array, data: Array) -> Array:
        page = lax.dynamic_slice_in_dim(data, source[b], 1, axis=1)
        return lax.dynamic_update_slice_in_dim(data, page, copy_to[b], axis=1)

    return _for_each(selected, lambda b, pools: jax.tree.map(partial(copy, b), pools), pools)


# Under `vmap`, a loop whose trip count differs between entries copies its state on every trip.
_most = jax.custom_batching.custom_vmap(lambda count: count)
_most.def_vmap(lambda _, __, counts: (_most(counts.max(0, initial=0)), False))


def _for_each(selected: Array, body: Callable[[Array, State], State], state: State) -> State:
    """Folds `body` over the indices at which `selected` is true, in order.

    Under `vmap` there may be spare trips, with an index past the end, which must change nothing.
    """
    indices = jnp.nonzero(selected, size=len(selected), fill_value=len(selected))[0]
    state = vary(state, variance(selected))
    return lax.fori_loop(0, _most(selected.sum()), lambda i, state: body(indices[i], state), state)
