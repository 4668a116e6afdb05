"""Saves, loads and frees prefixes: rows of the page tables that hold pages and take no part in steps."""

import jax.numpy as jnp
from jax import Array

from jaxops._caches.bookkeeping import table_step
from jaxops._caches.loops import is_index
from jaxops._caches.page_table import PageTable, replace_row
from jaxops._caches.requirements import Requirements
from jaxops._caches.state import Prefixes, State


def empty(count: int, tables: list[PageTable]) -> Prefixes:
    return Prefixes(
        lengths=jnp.zeros(count, jnp.int32),
        failed=jnp.zeros(count, bool),
        pages=tuple(jnp.full((count, table.pages.shape[1]), -1, jnp.int32) for table in tables),
        starts=tuple(jnp.zeros(count, jnp.int32) for _ in tables),
    )


def with_table(saved: Prefixes, table: PageTable) -> Prefixes:
    """The prefixes of a cache that has gained this table."""
    new = empty(len(saved.lengths), [table])
    return saved.replace(pages=saved.pages + new.pages, starts=saved.starts + new.starts)


def own_pages(saved: Prefixes, table: PageTable) -> Array:
    """`[prefixes]`: how many pages of the cache's first table each alone holds."""
    pages = saved.pages[0]
    references = jnp.take_along_axis(table.allocator.references[..., None, :], jnp.maximum(pages, 0), -1)
    return ((pages >= 0) & (references == 1)).sum(-1, dtype=jnp.int32)


@table_step
def save(requirements: Requirements, state: State, prefix: Array, sequence: Array) -> tuple[State, None]:
    prefix, _ = requirements.indices("prefix", prefix, len(_saved(state).lengths))
    prefix = jnp.where(sequence == -1, -1, prefix)
    sequence, is_wrong = requirements.indices("sequence", sequence, state.step.sequences)
    return _replace(state, prefix, sequence, is_wrong | state.step.failed[sequence]), None


@table_step
def free(requirements: Requirements, state: State, prefix: Array) -> tuple[State, None]:
    prefix, _ = requirements.indices("prefix", prefix, len(_saved(state).lengths))
    return _replace(state, prefix, jnp.int32(-1), jnp.bool_(False)), None


@table_step
def load(
    requirements: Requirements, state: State, sequence: Array, prefix: Array, length: Array | None
) -> tuple[State, None]:
    saved = _saved(state)
    sequence, _ = requirements.indices("sequence", sequence, state.step.sequences)
    sequence = jnp.where(prefix == -1, -1, sequence)
    prefix, is_wrong = requirements.indices("prefix", prefix, len(saved.lengths))
    has_tokens = (sequence >= 0) & ~is_wrong & ~saved.failed[prefix]

    whole = saved.lengths[prefix]
    length = whole if length is None else length
    message = "length is outside [0, the prefix's length]"
    is_within = ~has_tokens | ((length >= 0) & (length <= whole))
    is_good = has_tokens & requirements.require(is_within, message, length=length, that=whole)
    length = jnp.where(is_good, length, 0)
    if state.states or any(table.window for table in state.tables):
        message = "length is below the least for which the prefix's window layers still hold a whole window"
        if state.states:
            message = "length is below the prefix's, but a state cannot go back"
        least = whole - state.rewindable_from(whole, [starts[prefix] for starts in saved.starts])
        ok = requirements.require((length == 0) | (length >= least), message, length=length, that=least)
        # A scheduler cannot know this bound, so it is no failure: the sequence starts again.
        length = jnp.where(ok, length, 0)

    state = state.with_tables(
        table.assign(sequence, pages[prefix], jnp.where(length > 0, starts[prefix], 0), length)
        for table, pages, starts in zip(state.tables, saved.pages, saved.starts, strict=True)
    )
    is_target = is_index(sequence, state.step.sequences)
    return state.replace(step=state.step.start_over(is_target, length).fail(is_target & ~is_good)), None


def _saved(state: State) -> Prefixes:
    if state.prefixes is None:
        raise ValueError("the cache has no rows for prefixes; create it with prefixes=")
    return state.prefixes


def _replace(state: State, prefix: Array, sequence: Array, has_failed: Array) -> State:
    """Makes the prefix hold the sequence's pages, or none for a `sequence` of -1."""
    saved, step = _saved(state), state.step
    state = state.trimmed_to(step.end(is_index(sequence, step.sequences) & (prefix >= 0)))
    is_target = is_index(prefix, len(saved.lengths))

    def copied(per_sequence: Array, per_prefix: Array) -> Array:
        return jnp.where(is_target, jnp.where(sequence >= 0, per_sequence[sequence], 0), per_prefix)

    tables, pages, starts = [], [], []
    for table, old_pages, old_starts in zip(state.tables, saved.pages, saved.starts, strict=True):
        row = jnp.where(sequence >= 0, table.pages[sequence], -1)
        new_pages, allocator = replace_row(old_pages, table.allocator, prefix, row)
        tables.append(table.replace(allocator=allocator))
        pages.append(new_pages)
        starts.append(old_starts if table.start is None else copied(table.start, old_starts))
    failed = jnp.where(is_target, has_failed, saved.failed)
    saved = Prefixes(copied(step.lengths, saved.lengths), failed, tuple(pages), tuple(starts))
    return state.with_tables(tables).replace(prefixes=saved)
