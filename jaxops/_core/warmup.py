"""The warm-up loss and its gradient over chunks of queries, from three dense steps that a back end provides.

A chunk's `[queries, S]` scores and attention mass exist at once; nothing per head does. The backward pass
computes both again, from the saved log-sum-exp. Devices that divide the heads add up their parts of both.

With blocks, the indexer's pairs count blocks and the attention's count keys. A query sees the score of a
block if it sees the block's last key.
"""

import functools
from collections.abc import Hashable
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import key_offsets
from jaxops._core.args.indexer import query_gradients, seen_keys
from jaxops._core.args.losses import WarmupArgs, WarmupGradArgs
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks, scan_chunks
from jaxops._core.divergence import divergence, is_out_of_range, rescaled
from jaxops._core.sizes import pad_to

Term = Literal["mass", "score"]
CHUNK_PAIRS = 1 << 26


class Pairs(NamedTuple):
    """A chunk's queries and their sequences' keys. `z` is the product of a query and a key.

    A logit is `scale * z`, under the soft cap if there is one.
    """

    q: Array
    """`[B, T, H, D]`."""
    k: Array
    """`[B, S, G, D]`."""
    start: Array
    end: Array
    scale: Array
    soft_cap: float | None = None


class Steps(Protocol):
    """What a step returns for a pair that is not visible is undefined."""

    @property
    def rounds_factors(self) -> bool:
        """Whether `score_gradients` rounds `dy` to bfloat16 when queries and keys have that type."""

    def chunks(self, args: WarmupArgs) -> tuple[int, int]:
        """How many sequences and queries to take at a time."""

    def log_sum_exp(self, pairs: Pairs) -> Array:
        """`[B, H, T]`, of the logits over the visible keys."""

    def sum_heads(self, pairs: Pairs, per_head: Array, term: Term) -> Array:
        """`[B, T, S]`: the sum of `exp(logit - per_head)` or of `per_head * relu(z)`, for `[B, H, T]`."""

    def score_gradients(self, pairs: Pairs, weights: Array, dy: Array) -> tuple[Array, Array]:
        """`u = Σ_s dy * (z > 0) * k`, like `q`, and `dk = Σ_t,h dy * (z > 0) * weights * q`, `[B, S, D]`."""


def loss(steps: Steps, args: WarmupArgs) -> tuple[Array, Array]:
    """The loss, and each head's log-sum-exp."""
    keys = _keys(args)

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        index, weights, attention = _pairs(args, keys, chunk)
        mass, lse = _find_target(steps, args, chunk, index, attention)
        scores = _scores(steps, args, index, weights)
        return divergence(scores, mass, _visible(index)), lse.swapaxes(1, 2)

    return map_chunks(of_chunk, args.q.shape, steps.chunks(args))


def gradient(steps: Steps, backward: WarmupGradArgs) -> tuple[Array, Array, Array]:
    """The gradients of `index_q`, `index_k` (in float32) and `weights`."""
    args = backward.forward
    keys = _keys(args)

    def step(dk: Array, chunk: Chunk) -> tuple[Array, tuple[Array, Array]]:
        index, weights, attention = _pairs(args, keys, chunk)
        assert args.lse is not None
        mass = _mass(steps, args, attention, chunk.queries_of(args.lse).swapaxes(1, 2))
        finish = functools.partial(divergence, mass=mass, valid=_visible(index))
        (exact,) = jax.vjp(finish, _scores(steps, args, index, weights))[1](chunk.queries_of(backward.dloss))
        is_rounded = steps.rounds_factors and index.q.dtype == index.k.dtype == jnp.bfloat16
        dy = key_offsets.rounded(exact) if is_rounded else exact
        u, part = steps.score_gradients(index, jnp.where(chunk.fresh[:, None], weights, 0), dy)
        if is_rounded:
            typical = key_offsets.typical_of_range(index.k[:, :, 0], index.start, index.end)
            u = key_offsets.restore_in_scores(u, index.q, (exact - dy).sum(2), typical)
        dk = chunk.add_to_sequences(dk, part)
        return dk, query_gradients(u, *map(chunk.queries_of, (args.index_q, args.weights)))

    zeros = jnp.zeros(args.index_k.shape, jnp.float32)
    dk, (dq, dweights) = scan_chunks(step, zeros, args.q.shape, steps.chunks(args))
    return dq, _added_up(dk, args.head_shards.indexer), dweights


def accelerator_chunks(args: WarmupArgs, pairs: int) -> tuple[int, int]:
    """Of at most `pairs` queries times keys, and 2^27 elements of the queries and their gradients."""
    keys = args.k.shape[1]
    per_query = args.q[0, 0].size + 4 * args.index_q[0, 0].size
    return chunk_shape(args.q.shape, min(pairs // keys, (1 << 27) // per_query), 128)


def _keys(args: WarmupArgs) -> tuple[Array, Array]:
    """The indexer's and the attention's. An indexer's key that nobody sees becomes 0."""
    seen = seen_keys(*_whole_blocks(args.start, args.end, args.block_size), args.index_k.shape[1])
    return jnp.where(seen[..., None], args.index_k, 0)[:, :, None], args.k


def _pairs(args: WarmupArgs, keys: tuple[Array, Array], chunk: Chunk) -> tuple[Pairs, Array, Pairs]:
    """The indexer's pairs and weights, 0 for a query that sees nothing, and the attention's pairs."""
    index_q, weights, q, start, end = map(
        chunk.queries_of, (args.index_q, args.weights, args.q, args.start, args.end)
    )
    first_block, end_block = _whole_blocks(start, end, args.block_size)
    sees = (end_block > first_block)[..., None]
    index_k, k = map(chunk.sequences_of, keys)
    return (
        Pairs(jnp.where(sees[..., None], index_q, 0), index_k, first_block, end_block, jnp.float32(1)),
        jnp.where(sees, weights.astype(jnp.float32), 0).swapaxes(1, 2),
        Pairs(q, k, start, end, args.scale, args.soft_cap),
    )


def _whole_blocks(start: Array, end: Array, size: int) -> tuple[Array, Array]:
    """The range of the blocks whose last key is in `[start, end)`, or `[0, 0)`."""
    sees = end // size > start // size
    return jnp.where(sees, start // size, 0), jnp.where(sees, end // size, 0)


def _without_unfinished(attention: Pairs, size: int) -> Pairs:
    """Leaves out each query's unfinished block, which has no score."""
    _, end_block = _whole_blocks(attention.start, attention.end, size)
    return attention._replace(start=jnp.where(end_block > 0, attention.start, 0), end=end_block * size)


def _visible(pairs: Pairs) -> Array:
    key = jnp.arange(pairs.k.shape[1], dtype=jnp.int32)[None, None]
    return (key >= pairs.start[..., None]) & (key < pairs.end[..., None])


def _added_up(x: Array, shards: tuple[Hashable, ...]) -> Array:
    return jax.lax.psum(x, shards) if shards else x


def _scores(steps: Steps, args: WarmupArgs, index: Pairs, weights: Array) -> Array:
    return _added_up(steps.sum_heads(index, weights, "score"), args.head_shards.indexer)


def _mass(steps: Steps, args: WarmupArgs, attention: Pairs, lse: Array) -> Array:
    """`[b, t, blocks]`, like the scores."""
    mass = steps.sum_heads(attention, lse, "mass")
    if (size := args.block_size) > 1:
        blocks = args.index_k.shape[1]
        mass = pad_to(jnp.where(_visible(attention), mass, 0)[..., : blocks * size], {2: blocks * size})
        mass = mass.reshape(*mass.shape[:2], blocks, size).sum(3)
    return _added_up(mass, args.head_shards.attention)


def _find_target(
    steps: Steps, args: WarmupArgs, chunk: Chunk, index: Pairs, attention: Pairs
) -> tuple[Array, Array]:
    """The attention's mass on each block, and the log-sum-exp, `[b, H, t]`, that it is relative to."""

    shards = args.head_shards.attention

    def mass_under(lse: Array) -> tuple[Array, Array]:
        return _mass(steps, args, attention, lse), lse

    if args.lse is None:
        own = steps.log_sum_exp(attention)
        lse = rescaled(own, jnp.logaddexp(own, args.sinks[None, :, None]), 1, shards)
        if args.block_size == 1:
            return mass_under(lse)
    else:
        lse = chunk.queries_of(args.lse).swapaxes(1, 2)
    # Keys that have no score can take so much that what is left underflows.
    mass, _ = mass_under(lse)
    scored = _without_unfinished(attention, args.block_size)
    return jax.lax.cond(
        is_out_of_range(mass, _visible(index)).any(),
        lambda: mass_under(rescaled(steps.log_sum_exp(scored), lse, 1, shards)),
        lambda: (mass, lse),
    )
