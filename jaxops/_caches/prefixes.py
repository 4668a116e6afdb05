"""Saves, loads and frees prefixes: rows of the page tables that hold pages and take no part in steps."""

import dataclasses
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxops._caches import sliding, whole_rows
from jaxops._caches.allocator import Paging
from jaxops._caches.bookkeeping import end_step, start_over, table_step
from jaxops._caches.failures import check_indices, fail
from jaxops._caches.paged_state import PagedState, Prefixes
from jaxops._caches.requirements import Requirements, as_scalar

Paged = TypeVar("Paged", bound=PagedState)


def save(cache: Paged, prefix: Any, sequence: Any) -> Paged:
    return _save(cache, as_scalar("prefix", prefix), as_scalar("sequence", sequence))[0]


def free(cache: Paged, prefix: Any) -> Paged:
    return _free(cache, as_scalar("prefix", prefix))[0]


def load(cache: Paged, sequence: Any, prefix: Any, length: Any) -> Paged:
    length = None if length is None else as_scalar("length", length)
    return _load(cache, as_scalar("sequence", sequence), as_scalar("prefix", prefix), length)[0]


def _saved(cache: PagedState) -> Prefixes:
    if cache._prefixes is None:
        raise ValueError("the cache has no rows for prefixes; create it with prefixes=")
    return cache._prefixes


@table_step
def _save(requirements: Requirements, cache: Paged, prefix: Array, sequence: Array) -> tuple[Paged, None]:
    prefix, _ = check_indices(requirements, "prefix", prefix, len(_saved(cache).lengths))
    prefix = jnp.where(sequence == -1, -1, prefix)
    sequence, is_wrong = check_indices(requirements, "sequence", sequence, cache.sequences)
    return _replace(cache, prefix, sequence, is_wrong | cache.failed[sequence]), None


@table_step
def _free(requirements: Requirements, cache: Paged, prefix: Array) -> tuple[Paged, None]:
    prefix, _ = check_indices(requirements, "prefix", prefix, len(_saved(cache).lengths))
    return _replace(cache, prefix, jnp.int32(-1), jnp.bool_(False)), None


def _replace(cache: Paged, prefix: Array, sequence: Array, has_failed: Array) -> Paged:
    """Makes the prefix hold the sequence's pages, or none for a `sequence` of -1."""
    cache = cache._release(jnp.zeros(cache.sequences, bool))
    saved = _saved(cache)
    is_source = (jnp.arange(cache.sequences, dtype=jnp.int32) == sequence) & (prefix >= 0)
    is_target = jnp.arange(len(saved.lengths), dtype=jnp.int32) == prefix

    def copied(per_sequence: Array, per_prefix: Array) -> Array:
        return jnp.where(is_target, jnp.where(sequence >= 0, per_sequence[sequence], 0), per_prefix)

    tables = []
    pagings = []
    for (table, ledger), saved_table in zip(cache._pagings, saved.tables, strict=True):
        pages = jnp.where(sequence >= 0, table[sequence], -1)
        saved_table, ledger = whole_rows.replace(saved_table, ledger, prefix, pages)
        tables.append(saved_table)
        pagings.append(Paging(table, ledger))
    start = pagings[-1].ledger.start
    start = saved.start if start is None else copied(start, saved.start)
    failed = jnp.where(is_target, has_failed, saved.failed)
    saved = Prefixes(copied(cache.lengths, saved.lengths), failed, start, tuple(tables))
    return end_step(dataclasses.replace(cache._with_pagings(pagings), _prefixes=saved), is_source)


@table_step
def _load(
    requirements: Requirements, cache: Paged, sequence: Array, prefix: Array, length: Array | None
) -> tuple[Paged, None]:
    saved = _saved(cache)
    sequence, _ = check_indices(requirements, "sequence", sequence, cache.sequences)
    sequence = jnp.where(prefix == -1, -1, sequence)
    prefix, is_wrong = check_indices(requirements, "prefix", prefix, len(saved.lengths))
    has_tokens = (sequence >= 0) & ~is_wrong & ~saved.failed[prefix]

    whole = saved.lengths[prefix]
    length = whole if length is None else length
    message = "length is outside [0, the prefix's length]"
    is_within = ~has_tokens | ((length >= 0) & (length <= whole))
    is_good = has_tokens & requirements.require(is_within, message, length=length, that=whole)
    length = jnp.where(is_good, length, 0)
    if cache.windows:
        least = whole - sliding.rewindable(whole, saved.start[prefix], cache._widest_window)
        message = "length is below the least for which the prefix's window layers still hold a whole window"
        has_window = requirements.require(
            (length == 0) | (length >= least), message, length=length, that=least
        )
        # A scheduler cannot know this bound, so it is no failure: the sequence starts from its first token.
        length = jnp.where(has_window, length, 0)

    start = jnp.where(length > 0, saved.start[prefix], 0)
    pagings = [
        whole_rows.assign(paging, sequence, table[prefix], start, length, cache.page_size)
        for paging, table in zip(cache._pagings, saved.tables, strict=True)
    ]
    is_target = jnp.arange(cache.sequences, dtype=jnp.int32) == sequence
    return fail(start_over(cache._with_pagings(pagings), is_target, length), is_target & ~is_good), None
