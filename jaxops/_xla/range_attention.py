"""Range attention as FlashAttention in jnp: for each chunk of queries, a loop over the keys that it sees.

A CPU takes tiles whose logits stay in its cache. An accelerator takes larger ones, since each trip costs it
kernel launches. The backward pass walks the same tiles, and adds into whole float32 `dk` and `dv`.
With 16-bit queries a first walk corrects `delta`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import key_offsets
from jaxops._core.args.attention import group_queries, ungroup_queries
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks, scan_chunks
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import pad_to
from jaxops._core.target import Target
from jaxops._xla.steps import as_operand, product

State = TypeVar("State")
_NO_KEY = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Config:
    queries: int | None = setting(None, (32, 128, 256, 512, 2048))
    """The queries of one tile. By default it depends on the device and the heads."""
    keys: int | None = setting(None, (128, 256, 512, 1024, 4096))
    """The keys of one tile."""


class _Block(NamedTuple):
    """The keys of one tile. Those that none of its queries sees are 0."""

    first: Array
    k: Array
    """`[b, G, keys, D]`."""
    v: Array
    visible: Array
    """`[b, 1, rows, keys]`."""


class _Gradients(NamedTuple):
    """What the backward pass adds up over a chunk's blocks."""

    dq: Array
    missed: Array
    """What each row's logits' gradients lost of their sum when they were rounded."""
    sums: list[Array]
    """The whole `dk`, and then any `dv`."""


def range_attention(args: RangeAttentionArgs, target: Target) -> tuple[Array, Array]:
    shape, block_kv = _tile(args, target)
    heads = args.q.shape[2]
    groups = args.spec.groups

    def attend(chunk: Chunk) -> tuple[Array, Array]:
        q = as_operand(group_queries(chunk.queries_of(args.q), groups), target)

        def step(block: _Block, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            running_max, denominator, out = state
            logits = product("bgrd,bgsd->bgrs", q, block.k, target) * args.scale
            logits = jnp.where(block.visible, logits, -jnp.inf)
            new_max = jnp.maximum(running_max, logits.max(3, keepdims=True))
            rescale = jnp.exp(running_max - new_max)
            weights = jnp.exp(logits - new_max)
            denominator = denominator * rescale + weights.sum(3, keepdims=True)
            weights = weights if block.v.dtype == jnp.float32 else weights.astype(q.dtype)
            return new_max, denominator, out * rescale + product("bgrs,bgsd->bgrd", weights, block.v, target)

        # The sink is the first key. A finite floor keeps the differences defined in a row that has none.
        sinks = group_queries(jnp.broadcast_to(args.sinks[:, None], (*shape, heads, 1)), groups)
        floor = jnp.maximum(sinks, jnp.finfo(jnp.float32).min)
        state = (floor, jnp.exp(sinks - floor), jnp.zeros((*q.shape[:3], args.value_dim), jnp.float32))
        running_max, denominator, out = _fold_blocks(args, chunk, block_kv, target, step, state)

        out = jnp.where(_sees(args, chunk), ungroup_queries(out / denominator, shape[1], heads), 0)
        lse = ungroup_queries((running_max + jnp.log(denominator))[..., 0], shape[1], heads)
        return out.astype(args.q.dtype), lse

    return map_chunks(attend, args.q.shape, shape)


def range_attention_grad(args: RangeAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    forward = args.forward
    shape, block_kv = _tile(forward, target)
    # A gradient can be too small for float16, and a CPU gains little from bfloat16.
    rounds = forward.q.dtype == forward.k.dtype == jnp.bfloat16 and target.platform != "cpu"
    dtype = jnp.bfloat16 if rounds else jnp.float32

    def add_chunk(sums: list[Array], chunk: Chunk) -> tuple[list[Array], Array]:
        known = args.cotangents.part(chunk)
        sees = _sees(forward, chunk)
        fold_blocks = functools.partial(_fold_blocks, forward, chunk, block_kv, target)

        def as_rows(x: Array, keep: Array = sees) -> Array:
            x = jnp.where(keep, x, jnp.zeros((), x.dtype))
            return as_operand(group_queries(x, forward.spec.groups), target)

        def as_queries(x: Array) -> Array:
            return ungroup_queries(x, shape[1], forward.q.shape[2])

        q, dout, lse = map(as_rows, (chunk.queries_of(forward.q), known.dout, known.lse[..., None]))
        # A query that an earlier chunk had too must not add to the keys' gradients again.
        is_fresh = sees & chunk.fresh[..., None, None]
        fresh_q, fresh_dout = (as_rows(x, is_fresh) for x in (chunk.queries_of(forward.q), known.dout))

        delta = as_rows(known.delta[..., None])

        def recompute(block: _Block, shortfall: Array | float) -> tuple[Array, Array]:
            """The weights, and the gradients of the scaled logits."""
            logits = product("bgrd,bgsd->bgrs", q, block.k, target) * forward.scale
            weights = jnp.where(block.visible, jnp.exp(logits - lse), 0)
            return weights, weights * (product("bgrd,bgsd->bgrs", dout, block.v, target) - delta - shortfall)

        shortfall: Array | float = 0.0
        if forward.q.dtype != jnp.float32:
            excess = fold_blocks(
                lambda block, excess: excess + recompute(block, 0.0)[1].sum(3), jnp.zeros_like(lse[..., 0])
            )
            shortfall = as_rows(known.shortfall(as_queries(excess), forward.sinks)[..., None])

        def step(block: _Block, state: _Gradients) -> _Gradients:
            weights, dlogits = recompute(block, shortfall)
            exact = dlogits * forward.scale
            dlogits = key_offsets.rounded(exact) if rounds else exact
            missed = state.missed + (exact - dlogits).sum(3) if rounds else state.missed
            dq = product("bgrs,bgsd->bgrd", dlogits.astype(dtype), block.k, target)
            dk = product("bgrs,bgrd->bgsd", dlogits.astype(dtype), fresh_q, target)
            dv = product("bgrs,bgrd->bgsd", weights.astype(dtype), fresh_dout, target)
            terms = [dk + pad_to(dv, {3: dk.shape[3]})] if forward.v is None else [dk, dv]
            sums = [_add_keys(*pair, chunk, block.first) for pair in zip(state.sums, terms, strict=True)]
            return _Gradients(state.dq + dq, missed, sums)

        found = fold_blocks(
            step, _Gradients(jnp.zeros(q.shape, jnp.float32), jnp.zeros_like(lse[..., 0]), sums)
        )
        dq = as_queries(found.dq)
        if rounds:
            start, end = map(chunk.queries_of, (forward.start, forward.end))
            typical = key_offsets.typical_of_range(chunk.sequences_of(forward.k), start, end)
            dq = key_offsets.restore_in_queries(dq, as_queries(found.missed), typical)
        return found.sums, jnp.where(sees, dq, 0).astype(forward.q.dtype)

    zeros = [jnp.zeros(x.shape, jnp.float32) for x in (forward.k, forward.v) if x is not None]
    (dk, *dv), dq = scan_chunks(add_chunk, zeros, forward.q.shape, shape)
    return dq, dk, dv[0] if dv else None


def _tile(args: RangeAttentionArgs, target: Target) -> tuple[tuple[int, int], int]:
    """The shape of a chunk of queries, and the keys of a block."""
    config = config_for(Config, target)
    heads = args.q.shape[2]
    if target.platform == "cpu":
        block_q, block_kv = min(max(2048 // heads, 16), 256), 256
    else:
        block_q, block_kv = min(max((1 << 16) // heads, 128), 1024), 1024
    return chunk_shape(args.q.shape, config.queries or block_q), min(config.keys or block_kv, args.spec.keys)


def _fold_blocks(
    args: RangeAttentionArgs,
    chunk: Chunk,
    block_kv: int,
    target: Target,
    step: Callable[[_Block, State], State],
    state: State,
) -> State:
    """Calls `step` until every pair that the chunk sees has been visible in one block.

    Each block starts at the next key that some query sees, so the gaps between their ranges cost nothing.
    """
    start, end = (chunk.queries_of(x)[..., None] for x in (args.start, args.end))

    def next_key(position: Array | int) -> Array:
        return jnp.where(end > position, jnp.maximum(start, position), _NO_KEY).min()

    def visit(carry: tuple[Array, State]) -> tuple[Array, State]:
        position, state = carry
        first = jnp.minimum(position, args.spec.keys - block_kv)  # The last block moves back to fit.
        key = first + jnp.arange(block_kv, dtype=jnp.int32)[None, None]
        visible = (key >= jnp.maximum(start, position)) & (key < end)
        is_seen = visible.any(1)[:, None, :, None]

        def fetch(x: Array) -> Array:
            keys = as_operand(_keys_at(x, chunk, first, block_kv).swapaxes(1, 2), target)
            return jnp.where(is_seen, keys, jnp.zeros((), keys.dtype))

        k = fetch(args.k)
        v = k[..., : args.value_dim] if args.v is None else fetch(args.v)
        block = _Block(first, k, v, visible.repeat(args.spec.ratio, 1)[:, None])
        return next_key(first + block_kv), step(block, state)

    return lax.while_loop(lambda carry: carry[0] != _NO_KEY, visit, (next_key(0), state))[1]


def _corner(chunk: Chunk, first: Array) -> tuple[Array, ...]:
    return chunk.corner[0], first, jnp.int32(0), jnp.int32(0)


def _keys_at(x: Array, chunk: Chunk, first: Array, count: int) -> Array:
    """`count` rows of `[B, S, G, D]`, from the chunk's sequences."""
    sizes = (chunk.shape[0], count, *x.shape[2:])
    return lax.dynamic_slice(x, _corner(chunk, first), sizes, allow_negative_indices=False)


def _add_keys(total: Array, term: Array, chunk: Chunk, first: Array) -> Array:
    """Adds `[b, G, keys, D]` into `[B, S, G, D]`."""
    rows = _keys_at(total, chunk, first, term.shape[2]) + term.swapaxes(1, 2)
    return lax.dynamic_update_slice(total, rows, _corner(chunk, first), allow_negative_indices=False)


def _sees(args: RangeAttentionArgs, chunk: Chunk) -> Array:
    """`[b, t, 1, 1]`: whether each query has a key."""
    return (chunk.queries_of(args.end) > 0)[..., None, None]
