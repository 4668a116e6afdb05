"""Top-k on ranks, so that zeros and NaNs are ordered alike on every device.

An accelerator gets `lax.top_k`. On a CPU that keeps a heap, which is slow for a large `k`. There the last
winner's rank is found by bisection, and the winners are read out of bit masks.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.top_k import Selection, TopKArgs
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks
from jaxops._core.ranks import HIDDEN, rank, unrank
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target

_WORD = 32
_WORTH_COMPILING = 1 << 14  # Winners.
_CACHED = 1 << 17  # Ranks that stay in a CPU's cache through all the passes.


def top_k(args: TopKArgs, target: Target) -> tuple[Array, Array]:
    _, indices = select(args.x, args.selection, target)
    return jnp.where(indices >= 0, jnp.take_along_axis(args.x, indices, -1), -jnp.inf), indices


def select(x: Array, selection: Selection, target: Target) -> tuple[Array, Array]:
    """The ranks and indices of the best of `[rows, N]` floats or ranks, padded with `(HIDDEN, -1)`."""
    rows, width = x.shape
    k = min(selection.k, x.shape[1])
    on_cpu = target.platform == "cpu"
    bisect = on_cpu and k >= width // 64 and rows * k >= _WORTH_COMPILING

    def select_rows(chunk: Chunk) -> tuple[Array, Array]:
        ranks = chunk.sequences_of(x) if x.dtype == jnp.int32 else rank(chunk.sequences_of(x))
        best = (
            _by_bisection(k, selection.sorted, ranks)
            if bisect
            else _by_lax(k, selection.sorted, ranks, on_cpu)
        )
        return best[0][:, None], jnp.where(best[0] == HIDDEN, -1, best[1])[:, None]

    ranks, indices = map_chunks(
        select_rows, (rows, 1), chunk_shape((rows, 1), _CACHED // width if on_cpu else rows)
    )
    return pad_to(ranks[:, 0], {1: selection.k}, HIDDEN), pad_to(indices[:, 0], {1: selection.k}, -1)


def select_within(ranks: Array, ranges: Array, selection: Selection, target: Target) -> tuple[Array, Array]:
    """The float32 values and the indices of the best of each row of ranks within `ranges`, `[2, rows]`."""
    column = jnp.arange(ranks.shape[1], dtype=jnp.int32)[None]
    is_within = (column >= ranges[0, :, None]) & (column < ranges[1, :, None])
    best, indices = select(jnp.where(is_within, ranks, HIDDEN), selection, target)
    return jnp.where(indices >= 0, unrank(best), -jnp.inf), indices


def _by_lax(k: int, sorted: bool, ranks: Array, on_cpu: bool) -> tuple[Array, Array]:
    # The CPU's heap takes only floats. It ranks a negative NaN last, which is what `HIDDEN` becomes.
    indices = lax.top_k(unrank(ranks) if on_cpu else ranks, k)[1]
    best = jnp.take_along_axis(ranks, indices, 1)
    if not sorted:
        indices, best = lax.sort((jnp.where(best == HIDDEN, ranks.shape[1], indices), best), num_keys=1)
    return best, indices


def _by_bisection(k: int, sorted: bool, ranks: Array) -> tuple[Array, Array]:
    ranks = pad_to(ranks, {1: round_up(ranks.shape[1], _WORD)}, HIDDEN)

    def try_bit(i: Array, lowest: Array) -> Array:
        trial = lowest ^ (jnp.int32(1) << (31 - i))
        # XLA vectorises a sum of slices better than it does a reduction.
        counts = sum((part >= trial).astype(jnp.int32) for part in jnp.split(ranks, _WORD, 1))
        return jnp.where(jnp.sum(counts, 1, jnp.int32, keepdims=True) >= k, trial, lowest)

    lowest = jnp.full((len(ranks), 1), -(2**31), jnp.int32)
    threshold = lax.fori_loop(jnp.int32(0), jnp.int32(32), try_bit, lowest)
    indices = jax.vmap(functools.partial(_winners, k))(ranks, threshold)
    ranks = jnp.take_along_axis(ranks, indices, 1, mode="fill", fill_value=HIDDEN)
    if sorted:
        negated, indices = lax.sort((-ranks, indices), num_keys=1, is_stable=True)
        ranks = -negated
    return ranks, indices


def _winners(k: int, ranks: Array, threshold: Array) -> Array:
    """The indices of all above `threshold` and of the first that equal it, rising, then ones out of range."""
    bit = jnp.int32(1) << jnp.arange(_WORD, dtype=jnp.int32)[None]
    masks = (ranks > threshold, (ranks == threshold) & (threshold > HIDDEN))
    better, tied = (jnp.where(mask.reshape(-1, _WORD), bit, 0).sum(1, jnp.int32) for mask in masks)
    ties = lax.population_count(tied)
    room = k - lax.population_count(better).sum(dtype=jnp.int32) - (lax.cumsum(ties) - ties)
    words = better | jnp.where(room >= ties, tied, tied & ((jnp.int32(1) << _nth_bit(tied, room)) - 1))

    counts = lax.population_count(words)
    ends = lax.cumsum(counts)
    word = lax.cumsum(jnp.zeros(k, jnp.int32).at[ends].add(1, mode="drop", indices_are_sorted=True))
    bits, start = (x.at[word].get(mode="clip") for x in (words, ends - counts))
    return word * _WORD + _nth_bit(bits, jnp.arange(k, dtype=jnp.int32) - start)


def _nth_bit(words: Array, n: Array) -> Array:
    """The position of the set bit that has `n` set bits below it, or 0 for a negative `n`."""
    position = jnp.zeros_like(words)
    for step in (16, 8, 4, 2, 1):
        below = lax.population_count(words & ((jnp.int32(1) << (position + step)) - 1))
        position = jnp.where(below <= n, position + step, position)
    return position
