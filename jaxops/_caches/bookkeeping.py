"""The steps of a cache pytree that change its lengths and its table, each as one jitted function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._caches.failures import check_indices, fail
from jaxops._caches.requirements import Requirements, jit_with_requirements
from jaxops._caches.state import Cache
from jaxops._core.pool import Pool
from jaxops._parallel.sharding import gathered, sharded_like, variance, vary


def table_step(fn: Callable[..., tuple[Cache, Any]]) -> Callable[..., tuple[Cache, Any]]:
    """Jits `fn(requirements, cache, *arguments)`, which gets whole lengths and tables.

    Each field of the cache keeps the sharding that it had. What `fn` leaves alone does not pass through the
    jitted function, which when called eagerly would copy it.
    """

    @jit_with_requirements
    def changes(requirements: Requirements, cache: Cache, *arguments: Array | None) -> tuple[Cache, Any]:
        before = jax.tree.map(
            lambda x: x if isinstance(x, Pool) else gathered(x), cache, is_leaf=lambda x: isinstance(x, Pool)
        )
        after, others = fn(requirements, before, *gathered(arguments))
        after = end_step(after, after.failed)
        # In a `shard_map`, a loop over `write` must leave the type of `failed` as it finds it.
        after = dataclasses.replace(after, failed=vary(after.failed, variance(after._granted)))
        kept = jax.tree.map(
            lambda new, old, x: None if new is old else sharded_like(new, x), after, before, cache
        )
        return kept, others

    def run(cache: Cache, *arguments: Array | None) -> tuple[Cache, Any]:
        if cache.lengths.ndim > 1:
            raise ValueError(
                f"the cache is a stack of caches, with lengths of shape {cache.lengths.shape}; "
                "call its methods under jax.vmap"
            )
        changed, others = changes(cache, *arguments)
        return jax.tree.map(lambda old, new: old if new is None else new, cache, changed), others

    return run


def end_step(cache: Cache, ended: Array) -> Cache:
    """With no tokens pending, a later `write` cannot reach a page that is now shared or given back.

    The other sequences' steps go on, and their rows keep their places in a packed batch.
    """
    return dataclasses.replace(cache, _granted=jnp.where(ended, 0, cache._granted))


def shorten(cache: Cache, selected: Array, lengths: Array | int) -> Cache:
    """Gives the `selected` sequences new `lengths`. The rows past those are cleared before reuse."""
    return dataclasses.replace(
        cache,
        lengths=jnp.where(selected, lengths, cache.lengths),
        _blank_until=jnp.where(selected, lengths, cache._blank_until),
    )


def start_over(cache: Cache, selected: Array, lengths: Array | int) -> Cache:
    """Makes the `selected` sequences new ones of these `lengths`, which have no step and have not failed."""
    cache = shorten(end_step(cache, selected), selected, lengths)
    return dataclasses.replace(cache, failed=cache.failed & ~selected)


@table_step
def extend(
    requirements: Requirements, cache: Cache, counts: Array, rows: Array | None, clear_all: Array
) -> tuple[Cache, tuple[Array, Any]]:
    """Also gives who was admitted, and what `_prepare_rows` still has to do to the storage.

    `rows` is how many the caller has for each sequence, if that is known.
    """
    counts = jnp.broadcast_to(counts, cache.lengths.shape)
    ok = requirements.require(counts >= 0, "counts has a negative entry", counts=counts)
    if rows is not None:
        ok &= requirements.require(counts <= rows, "counts is above T, the rows of k", counts=counts, T=rows)
    cache = fail(cache, ~ok)
    counts = jnp.maximum(counts, 0)
    fits = ~cache.failed & (counts <= cache.max_len - cache.lengths)
    cache, admitted, work = cache._reserve(requirements, counts, fits, clear_all)
    granted = jnp.where(admitted, counts, 0)
    cache = dataclasses.replace(
        cache, lengths=cache.lengths + granted, _first=cache.lengths, _requested=counts, _granted=granted
    )
    return cache, (admitted, work)


@table_step
def rewind(requirements: Requirements, cache: Cache, counts: Array) -> tuple[Cache, None]:
    limit = cache.rewindable
    ok = requirements.require(counts >= 0, "counts has a negative entry", counts=counts)
    message = "counts is above rewindable, the most that each sequence can go back"
    ok &= requirements.require((counts <= limit) | cache.failed, message, counts=counts, rewindable=limit)
    goes_back = (counts > 0) & ~cache.failed
    cache = shorten(end_step(cache, goes_back), goes_back, cache.lengths - counts)
    return fail(cache, ~ok)._release(jnp.zeros(cache.sequences, bool)), None


@table_step
def free(requirements: Requirements, cache: Cache, finished: Array) -> tuple[Cache, None]:
    if finished.dtype == bool:
        return start_over(cache, finished, 0)._release(finished), None
    indices, _ = check_indices(requirements, "finished", finished.ravel(), cache.sequences)
    times = jnp.zeros(cache.sequences, jnp.int32).at[indices].add(1, mode="drop", wrap_negative_indices=False)
    message = "finished repeats an index; if it is a mask, pass it as bool"
    # A mask of integers names the wrong sequences, so none of them may pass for one that was meant.
    is_list = requirements.require((times <= 1).all(), message, finished=finished)
    return fail(start_over(cache, times > 0, 0), (times > 0) & ~is_list)._release(times > 0), None


@table_step
def reorder(requirements: Requirements, cache: Cache, sources: Array) -> tuple[Cache, None]:
    return _copy(cache, *check_indices(requirements, "sources", sources, cache.sequences)), None


@table_step
def fork(requirements: Requirements, cache: Cache, source: Array, target: Array) -> tuple[Cache, None]:
    is_pair = (source != -1) & (target != -1)
    source, _ = check_indices(requirements, "source", jnp.where(is_pair, source, -1), cache.sequences)
    target, _ = check_indices(requirements, "target", jnp.where(is_pair, target, -1), cache.sequences)

    def for_each_target(start: int) -> Any:
        return jnp.full(cache.sequences, start, jnp.int32).at[target]

    highest = for_each_target(-1).max(source, mode="drop", wrap_negative_indices=False)
    lowest = for_each_target(cache.sequences).min(source, mode="drop", wrap_negative_indices=False)
    message = "target repeats an index with different sources"
    has_one_source = requirements.require(lowest >= highest, message, source=source, target=target)
    is_wrong = (lowest < 0) | ~has_one_source
    return _copy(cache, jnp.where(is_wrong, -1, highest), is_wrong), None


def _copy(cache: Cache, sources: Array, is_wrong: Array) -> Cache:
    """Makes sequence `b` a copy of `sources[b]`, unless that is -1. Then those that are wrong fail."""
    own = jnp.arange(cache.sequences, dtype=jnp.int32)
    sources = jnp.where(sources < 0, own, sources)
    replaced = sources != own
    copied = jnp.zeros_like(replaced).at[sources].max(replaced)
    cache = dataclasses.replace(
        end_step(cache, replaced | copied),
        lengths=cache.lengths[sources],
        failed=cache.failed[sources],
        _blank_until=cache._blank_until[sources],
    )
    return fail(cache, is_wrong)._take(sources)
