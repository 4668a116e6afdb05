"""Copies one sequence's tokens out of a cache, and into another."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._caches import sliding, snapshot_format, tokens
from jaxops._caches.bookkeeping import start_over, table_step
from jaxops._caches.failures import check_indices
from jaxops._caches.requirements import Requirements, as_scalar, jit_with_requirements, require
from jaxops._caches.snapshot_format import Span, entry_name, most_saved
from jaxops._caches.state import Cache, CacheState, Part
from jaxops._core.pool import Pool
from jaxops._core.sizes import ceil_div, floor_pow2, pad_to, round_up
from jaxops._dispatch import checks
from jaxops._parallel.sharding import gathered, is_concrete, mesh_of


def snapshot(cache: CacheState, sequence: Any, max_len: Any) -> dict[str, Any]:
    parts = cache._parts()
    for name, part in parts.items():
        checks.as_written(name, part.pool)
    sequence = as_scalar("sequence", sequence)
    span = _find_span(cache, sequence)
    length = span.length
    if max_len is None and not is_concrete(length):
        raise ValueError("max_len is needed under jit, since it sets the size of the snapshot's arrays")
    max_len = int(length) if max_len is None else checks.as_static_int("max_len", max_len, 0)
    require(length <= max_len, f"the sequence is longer than max_len, which is {max_len}", length=length)

    found = _read(cache, sequence, span, _rounded(max_len) if is_concrete(length) else max_len)
    entries = {"format": np.int32(snapshot_format.FORMAT), **span._asdict()}
    entries |= snapshot_format.describe_model(cache)
    on_host = all(map(is_concrete, jax.tree.leaves((found, entries))))
    found = jax.device_get(found) if on_host else found
    for name, part in parts.items():
        entries[entry_name(name, part)] = found[name][:, : most_saved(cache, part, max_len)]
    # safetensors takes only NumPy arrays, and reads their memory as if it were in C's order.
    return jax.tree.map(functools.partial(np.array, order="C") if on_host else jnp.asarray, entries)


def restore(cache: Cache, sequence: Any, snapshot: Mapping[str, Any]) -> tuple[Cache, Array]:
    sequence = as_scalar("sequence", sequence)
    saved, span, is_valid = snapshot_format.open_for(cache, snapshot)
    renewed, admitted = _renew(cache, sequence, *span, is_valid)
    if is_concrete(admitted) and not admitted:
        return cache, admitted
    for name, x in saved.items():
        if isinstance(x, np.ndarray):
            saved[name] = np.pad(x, ((0, 0), (0, _rounded(x.shape[1]) - x.shape[1]), (0, 0), (0, 0)))
    return renewed._with_pools(_write(renewed, sequence, span, admitted, saved)), admitted


def _rounded(rows: int) -> int:
    """At most a quarter more, or 64. Eager calls then share a few programs, whatever their lengths."""
    return round_up(max(rows, 1), max(floor_pow2(max(rows, 1)) // 4, 64))


@jit_with_requirements
def _find_span(requirements: Requirements, cache: CacheState, sequence: Array) -> Span:
    """The length is -1 for a sequence that has failed or does not exist, so that `restore` refuses it."""
    message = f"sequence is outside [0, {cache.sequences})"
    ok = requirements.require((sequence >= 0) & (sequence < cache.sequences), message, sequence=sequence)
    length, rewindable, failed = (
        x[sequence] for x in gathered((cache.lengths, cache.rewindable, cache.failed))
    )
    ok &= requirements.require(
        ~failed, "the sequence has failed, and has no tokens to save", sequence=sequence
    )
    # The last token's whole window is saved if it is held, so that this token can be computed again.
    start = sliding.first_needed(length - jnp.minimum(rewindable, 1), cache._widest_window)
    return Span(jnp.where(ok, length, -1), start if cache.windows else jnp.zeros_like(length))


@functools.partial(jax.jit, static_argnums=3)
def _read(cache: CacheState, sequence: Array, span: Span, max_len: int) -> dict[str, Array]:
    def read(part: Part) -> Array:
        pool, table = cache._as_pages(part)
        row = jnp.arange(most_saved(cache, part, max_len), dtype=jnp.int32)[None]
        position = span.start(part) + row
        entry, slot = jnp.divmod(position, pool.layout.page_size)
        layer = jnp.arange(len(pool.data), dtype=jnp.int32)[:, None]
        found = tokens.gather(
            pool, layer, tokens.find_pages(pool, table, sequence, entry), slot, as_bits=True
        )
        return jnp.where((position < span.length)[..., None, None], found, 0)

    with mesh_of(cache):
        return {name: read(part) for name, part in cache._parts().items()}


@table_step
def _renew(
    requirements: Requirements, cache: Cache, sequence: Array, length: Array, start: Array, is_valid: Array
) -> tuple[Cache, Array]:
    sequence, _ = check_indices(requirements, "sequence", sequence, cache.sequences)
    fits = is_valid & (sequence >= 0) & (length <= cache.max_len)
    cache, admitted = cache._renew(sequence, start, length, fits)
    is_target = admitted & (jnp.arange(cache.sequences, dtype=jnp.int32) == sequence)
    return start_over(cache, is_target, length), admitted


@jax.jit
def _write(
    cache: CacheState, sequence: Array, span: Span, admitted: Array, saved: dict[str, Array]
) -> dict[str, Pool]:
    """Writes whole pages, with zeros around the tokens, so that nothing is left of their last holder."""

    def write(part: Part, rows: Array) -> Pool:
        pool, table = cache._as_pages(part)
        rows = rows[:, : cache.max_len]
        # A contiguous buffer is one large page, of which only the start is written.
        size = max(rows.shape[1], 1) if pool.own_pages else pool.layout.page_size
        start = span.start(part)
        first_entry, skipped = jnp.divmod(start, size)
        count = ceil_div(rows.shape[1] + (size - 1) * part.slides, size)
        rows = pad_to(rows, {1: count * size})
        if part.slides:
            shifted = jnp.pad(rows, ((0, 0), (size, 0), (0, 0), (0, 0)))
            rows = lax.dynamic_slice_in_dim(shifted, size - skipped, count * size, 1)
        entry = first_entry + jnp.arange(count, dtype=jnp.int32)
        pages = jnp.where(admitted, tokens.find_pages(pool, table, sequence, entry), -1)
        by_page = rows.reshape(len(rows), count, size, *rows.shape[2:])
        return part.pool.with_data(tokens.write_pages(pool, pages, by_page))

    with mesh_of(cache):
        return {name: write(part, saved[name]) for name, part in cache._parts().items()}
