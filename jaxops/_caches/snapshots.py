"""Copies one sequence's tokens out of a cache, and into another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._caches import snapshot_format, tokens
from jaxops._caches.bookkeeping import table_step
from jaxops._caches.loops import is_index
from jaxops._caches.page_table import first_needed
from jaxops._caches.requirements import Requirements, jit_with_requirements, require
from jaxops._caches.snapshot_format import Part, Snapshot, Span, parts_of
from jaxops._caches.state import State
from jaxops._core.pool import Pool
from jaxops._core.sizes import ceil_div, floor_pow2, pad_to, round_up
from jaxops._dispatch import checks
from jaxops._parallel.sharding import gathered, is_concrete, mesh_of


def snapshot(state: State, sequence: Array, max_len: int | None) -> dict[str, Array | np.ndarray]:
    span = _find_span(state, sequence)
    length = span.length
    if max_len is None and not is_concrete(length):
        raise ValueError("max_len is needed under jit, since it sets the size of the snapshot's arrays")
    max_len = int(length) if max_len is None else checks.as_static_int("max_len", max_len, 0)
    require(length <= max_len, f"the sequence is longer than max_len, which is {max_len}", length=length)

    found = _read(state, sequence, span, _rounded(max_len) if is_concrete(length) else max_len)
    entries = {"format": np.int32(snapshot_format.FORMAT), **span.entries}
    entries |= snapshot_format.describe_model(state)
    on_host = all(map(is_concrete, jax.tree.leaves((found, entries))))
    for part, rows in zip(parts_of(state), jax.device_get(found) if on_host else found, strict=True):
        entries[part.entry] = rows[:, : part.most_rows(max_len)]
    # safetensors takes only NumPy arrays, and reads their memory as if it were in C's order.
    return jax.tree.map(functools.partial(np.array, order="C") if on_host else jnp.asarray, entries)


def restore(state: State, sequence: Array, snapshot: Snapshot) -> tuple[State, Array]:
    saved, span, is_valid = snapshot_format.open_for(state, snapshot)
    renewed, admitted = _renew(state, sequence, span, is_valid)
    if is_concrete(admitted) and not admitted:
        return state, admitted
    padded = [
        np.pad(x, ((0, 0), (0, _rounded(x.shape[1]) - x.shape[1]), (0, 0), (0, 0)))
        if isinstance(x, np.ndarray) and part.group.kind != "states"
        else x
        for part, x in zip(parts_of(state), saved, strict=True)
    ]
    return renewed.with_pools(_write(renewed, sequence, span, admitted, padded)), admitted


def _rounded(rows: int) -> int:
    """At most a quarter more, or 64. Eager calls then share a few programs, whatever their lengths."""
    return round_up(max(rows, 1), max(floor_pow2(max(rows, 1)) // 4, 64))


@jit_with_requirements
def _find_span(requirements: Requirements, state: State, sequence: Array) -> Span:
    """The length is -1 for a sequence that has failed or does not exist, so that `restore` refuses it."""
    step = state.step
    message = f"sequence is outside [0, {step.sequences})"
    ok = requirements.require((sequence >= 0) & (sequence < step.sequences), message, sequence=sequence)
    length, rewindable, failed = (
        x[sequence] for x in gathered((step.lengths, state.rewindable, step.failed))
    )
    message = "the sequence has failed, and has no tokens to save"
    ok &= requirements.require(~failed, message, sequence=sequence)
    # The last token's whole window is saved if it is held, so that this token can be computed again.
    rewindable = jnp.minimum(rewindable, 1)
    start = first_needed(length - rewindable, state.widest_window)
    return Span(
        jnp.where(ok, length, -1), start, rewindable if snapshot_format.has_window_pools(state) else None
    )


@functools.partial(jax.jit, static_argnums=3)
def _read(state: State, sequence: Array, span: Span, max_len: int) -> list[Array]:
    def read(part: Part) -> Array:
        _, group, pool = part
        row = jnp.arange(part.most_rows(max_len), dtype=jnp.int32)[None]
        positions = span.start(group) + row
        layers = jnp.arange(len(pool.data), dtype=jnp.int32)[:, None]
        found = tokens.read(group.as_pages(pool), group.page_table, layers, sequence, positions, as_bits=True)
        return jnp.where((row < span.rows(group))[..., None, None], found, 0)

    with mesh_of(state):
        return [read(part) for part in parts_of(state)]


@table_step
def _renew(
    requirements: Requirements, state: State, sequence: Array, span: Span, is_valid: Array
) -> tuple[State, Array]:
    """Swaps the sequence's room for unshared room that covers the span, if there is enough."""
    step = state.step
    sequence, _ = requirements.indices("sequence", sequence, step.sequences)
    admitted = is_valid & (sequence >= 0) & (span.length <= step.max_len)
    tables = state.trimmed_to(step).tables  # Without the pages of sequences that failed in a `write`.
    starts = [span.start(group) for group in state.groups if group.table is not None]
    for table, start in zip(tables, starts, strict=True):
        admitted &= table.can_renew(sequence, start, span.length)
    sequence = jnp.where(admitted, sequence, -1)
    state = state.with_tables(x.renew(sequence, y, span.length) for x, y in zip(tables, starts, strict=True))
    return state.replace(step=step.start_over(is_index(sequence, step.sequences), span.length)), admitted


@jax.jit
def _write(state: State, sequence: Array, span: Span, admitted: Array, saved: list[Array]) -> list[Pool]:
    """Writes whole pages, with zeros around the tokens, so that nothing is left of their last holder."""

    def write(part: Part, rows: Array) -> Pool:
        group = part.group
        pool = group.as_pages(part.pool)
        rows = rows[:, : group.rows_for(int(state.step.max_len))]
        # A contiguous buffer is one large page, of which only the start is written.
        size = max(rows.shape[1], 1) if pool.own_pages else pool.layout.page_size
        first_entry, skipped = jnp.divmod(span.start(group), size)
        count = ceil_div(rows.shape[1] + (size - 1 if group.window else 0), size)
        rows = pad_to(rows, {1: count * size})
        if group.window:
            shifted = jnp.pad(rows, ((0, 0), (size, 0), (0, 0), (0, 0)))
            rows = lax.dynamic_slice_in_dim(shifted, size - skipped, count * size, 1)
        entry = first_entry + jnp.arange(count, dtype=jnp.int32)
        pages = jnp.where(admitted, tokens.find_pages(pool, group.page_table, sequence, entry), -1)
        by_page = rows.reshape(len(rows), count, size, *rows.shape[2:])
        return part.pool.with_data(tokens.write_pages(pool, pages, by_page))

    with mesh_of(state):
        return [write(part, rows) for part, rows in zip(parts_of(state), saved, strict=True)]
