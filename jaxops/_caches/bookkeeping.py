"""The calls that change a cache's lengths and its tables, each as one jitted function."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._caches import admission
from jaxops._caches.clearing import Clearing, clear
from jaxops._caches.groups import Group
from jaxops._caches.page_table import first_needed
from jaxops._caches.requirements import Requirements, jit_with_requirements
from jaxops._caches.state import State
from jaxops._core.pool import is_pool
from jaxops._parallel.page_share import PageShare
from jaxops._parallel.sharding import gathered, is_concrete, sharded_like, variance, vary

Result = TypeVar("Result")


def table_step(fn: Callable[..., tuple[State, Result]]) -> Callable[..., tuple[State, Result]]:
    """Jits `fn(requirements, state, *arguments)`, which gets whole lengths and tables.

    Each array of the state keeps the sharding that it had. What `fn` leaves alone does not pass through the
    jitted function, which when called eagerly would copy it.
    """

    @jit_with_requirements
    def changes(requirements: Requirements, state: State, *arguments: object) -> tuple[State, Result]:
        before = jax.tree.map(lambda x: x if is_pool(x) else gathered(x), state, is_leaf=is_pool)
        after, result = fn(requirements, before, *gathered(arguments))
        step = after.step.end(after.step.failed)
        # In a `shard_map`, a loop over `write` must leave the type of `failed` as it finds it.
        after = after.replace(step=step.replace(failed=vary(step.failed, variance(step.granted))))
        changed = jax.tree.map(
            lambda new, old, x: None if new is old else sharded_like(new, x), after, before, state
        )
        return changed, result

    def run(state: State, *arguments: object) -> tuple[State, Result]:
        if state.step.lengths.ndim > 1:
            raise ValueError(
                f"the cache is a stack of caches, with lengths of shape {state.step.lengths.shape}; "
                "call its methods under jax.vmap"
            )
        PageShare.of(state)  # This raises in a `shard_map` that divides the pages' slots.
        changed, result = changes(state, *arguments)
        return jax.tree.map(lambda old, new: old if new is None else new, state, changed), result

    return run


def admits(state: State, counts: Array, priority: Array | None) -> Array:
    return _reserve(state, counts, priority, None, np.False_)[1][0]


def extend(
    state: State, counts: Array, priority: Array | None = None, rows: int | None = None
) -> tuple[State, Array]:
    """Also gives who was admitted. `rows` is how many the caller has for each sequence, if that is known."""
    # Outside `jit`, clearing one row copies the storage, so it is done as seldom as possible.
    clear_all = np.bool_(is_concrete(state.step.lengths))
    state, (admitted, work) = _reserve(state, counts, priority, rows, clear_all)
    groups = (x.replace(stores=clear(x.stores, todo)) for x, todo in zip(state.groups, work, strict=True))
    return state.replace(groups=tuple(groups)), admitted


@table_step
def _reserve(
    requirements: Requirements,
    state: State,
    counts: Array,
    priority: Array | None,
    rows: Array | None,
    clear_all: Array,
) -> tuple[State, tuple[Array, list[Clearing]]]:
    counts = jnp.broadcast_to(counts, state.step.lengths.shape)
    ok = requirements.require(counts >= 0, "counts has a negative entry", counts=counts)
    if rows is not None:
        ok &= requirements.require(counts <= rows, "counts is above T, the rows of k", counts=counts, T=rows)
    order = None
    if priority is not None:
        ok &= requirements.require(~jnp.isnan(priority), "priority has a NaN", priority=priority)
        order = jnp.argsort(priority, stable=True, descending=True).astype(jnp.int32)
    step = state.step.fail(~ok)
    state = state.trimmed_to(step)
    counts = jnp.maximum(counts, 0)
    fits = ~step.failed & (counts <= step.max_len - step.lengths)
    for group in state.groups:
        if group.window:
            _require_window_pages(requirements, group, step.lengths, jnp.where(fits, counts, 0))

    tables, fits = admission.admit(state.tables, step.lengths, counts, fits, order)
    reserved = [group.reserve(step, counts, fits, clear_all) for group in state.with_tables(tables).groups]
    admitted = reserved[0].admitted  # If there are several groups, `admit` has made them agree.
    step = step.begin(counts, admitted, functools.reduce(jnp.minimum, [x.blank_until for x in reserved]))
    state = state.replace(step=step).with_tables(x.table for x in reserved if x.table is not None)
    return state, (admitted, [x.clearing for x in reserved])


def _require_window_pages(requirements: Requirements, group: Group, lengths: Array, counts: Array) -> None:
    """A step that no `free` could make room for raises. Under `jit` it is refused like any other."""
    table = group.table
    assert table is not None
    needed = jnp.where(
        counts > 0, table.pages_between(first_needed(lengths, table.window), lengths + counts), 0
    )
    pages = table.allocator.pages
    if group.kind == "layers":
        room, fix = f"window_pages, which is {pages}", "create the cache with more window_pages"
    else:
        room, fix = f"the {pages} of the pool {group.stores[0].name!r}", "give with_pool more pages"
    message = (
        f"counts has a step that needs more pages than {room}, so it can never be admitted. "
        f"Cut it into shorter steps, or {fix}"
    )
    requirements.require(needed <= pages, message, **{"the most that one needs": needed.max()})


@table_step
def rewind(requirements: Requirements, state: State, counts: Array) -> tuple[State, None]:
    step, limit = state.step, state.rewindable
    ok = requirements.require(counts >= 0, "counts has a negative entry", counts=counts)
    message = "counts is above rewindable, the most that each sequence can go back"
    ok &= requirements.require((counts <= limit) | step.failed, message, counts=counts, rewindable=limit)
    return state.trimmed_to(step.shorten((counts > 0) & ~step.failed, step.lengths - counts).fail(~ok)), None


@table_step
def free(requirements: Requirements, state: State, finished: Array) -> tuple[State, None]:
    step = state.step
    if finished.dtype == bool:
        return state.trimmed_to(step.start_over(finished, 0)), None
    indices, _ = requirements.indices("finished", finished.ravel(), step.sequences)
    times = jnp.zeros(step.sequences, jnp.int32).at[indices].add(1, mode="drop", wrap_negative_indices=False)
    message = "finished repeats an index; if it is a mask, pass it as bool"
    # A mask of integers names the wrong sequences, so none of them may pass for one that was meant.
    is_list = requirements.require((times <= 1).all(), message, finished=finished)
    return state.trimmed_to(step.start_over(times > 0, 0).fail((times > 0) & ~is_list)), None


@table_step
def reorder(requirements: Requirements, state: State, sources: Array) -> tuple[State, None]:
    return _copy(state, *requirements.indices("sources", sources, state.step.sequences)), None


@table_step
def fork(requirements: Requirements, state: State, source: Array, target: Array) -> tuple[State, None]:
    count = state.step.sequences
    is_pair = (source != -1) & (target != -1)
    source, _ = requirements.indices("source", jnp.where(is_pair, source, -1), count)
    target, _ = requirements.indices("target", jnp.where(is_pair, target, -1), count)
    highest = jnp.full(count, -1, jnp.int32).at[target].max(source, mode="drop", wrap_negative_indices=False)
    lowest = jnp.full_like(highest, count).at[target].min(source, mode="drop", wrap_negative_indices=False)
    message = "target repeats an index with different sources"
    has_one_source = requirements.require(lowest >= highest, message, source=source, target=target)
    is_wrong = (lowest < 0) | ~has_one_source
    return _copy(state, jnp.where(is_wrong, -1, highest), is_wrong), None


def _copy(state: State, sources: Array, is_wrong: Array) -> State:
    """Makes sequence `b` a copy of `sources[b]`, unless that is -1. Then those that are wrong fail."""
    sources = jnp.where(sources < 0, jnp.arange(state.step.sequences, dtype=jnp.int32), sources)
    groups = tuple(group.copy(sources) for group in state.groups)
    return state.replace(groups=groups).trimmed_to(state.step.copy(sources).fail(is_wrong))
