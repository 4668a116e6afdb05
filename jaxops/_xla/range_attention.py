"""Range attention in jnp: for each chunk of queries, `flash`'s loop over the keys that it sees.

A CPU takes tiles whose logits stay in its cache. An accelerator takes larger ones, since each trip costs it
kernel launches. The backward pass walks the same tiles, and adds into whole float32 `dk` and `dv`.
With 16-bit queries a first walk corrects `delta`.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import key_offsets
from jaxops._core.args.attention import group_queries, ungroup_queries
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs
from jaxops._core.chunks import Chunk, chunk_shape, map_chunks, scan_chunks
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import pad_to
from jaxops._core.soft_cap import through_cap
from jaxops._core.target import Target
from jaxops._xla.flash import Block, Queries, fold_blocks
from jaxops._xla.steps import as_operand, product


@dataclasses.dataclass(frozen=True)
class Config:
    queries: int | None = setting(None, (32, 128, 256, 512, 2048))
    """The queries of one tile. By default it depends on the device and the heads."""
    keys: int | None = setting(None, (128, 256, 512, 1024, 4096))
    """The keys of one tile."""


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
        sinks = group_queries(jnp.broadcast_to(args.sinks[:, None], (*shape, heads, 1)), groups)
        keys = _Keys(args, chunk, block_kv, target)
        start, end = map(chunk.queries_of, (args.start, args.end))
        out, lse = Queries(q, args.scale, args.soft_cap, target).attend(
            keys, start, end, sinks, args.value_dim
        )
        return ungroup_queries(out, shape[1], heads).astype(args.q.dtype), ungroup_queries(
            lse, shape[1], heads
        )

    return map_chunks(attend, args.q.shape, shape)


def range_attention_grad(args: RangeAttentionGradArgs, target: Target) -> tuple[Array, Array, Array | None]:
    forward = args.forward
    shape, block_kv = _tile(forward, target)
    # A gradient can be too small for float16, and a CPU gains little from bfloat16.
    rounds = forward.q.dtype == forward.k.dtype == jnp.bfloat16 and target.platform != "cpu"
    dtype = jnp.bfloat16 if rounds else jnp.float32

    def add_chunk(sums: list[Array], chunk: Chunk) -> tuple[list[Array], Array]:
        known = args.cotangents.part(chunk)
        keys = _Keys(forward, chunk, block_kv, target)
        start, end = map(chunk.queries_of, (forward.start, forward.end))
        sees = (end > 0)[..., None, None]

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

        def recompute(block: Block, shortfall: Array | float) -> tuple[Array, Array, Array]:
            """The logits, the weights, and the logits' gradients."""
            logits = Queries(q, forward.scale, forward.soft_cap, target).logits(block)
            weights = block.masked(jnp.exp(logits - lse), 0)
            dweights = product("bgrd,bgsd->bgrs", dout, block.v, target)
            return logits, weights, weights * (dweights - delta - shortfall)

        def add_excess(block: Block, excess: Array) -> Array:
            return excess + recompute(block, 0.0)[2].sum(3)

        shortfall: Array | float = 0.0
        if forward.q.dtype != jnp.float32:
            excess = fold_blocks(keys, start, end, add_excess, jnp.zeros_like(lse[..., 0]))
            shortfall = as_rows(known.shortfall(as_queries(excess), forward.sinks)[..., None])

        def step(block: Block, state: _Gradients) -> _Gradients:
            logits, weights, dlogits = recompute(block, shortfall)
            exact = through_cap(dlogits, logits, forward.soft_cap) * forward.scale
            dlogits = key_offsets.rounded(exact) if rounds else exact
            missed = state.missed + (exact - dlogits).sum(3) if rounds else state.missed
            dq = product("bgrs,bgsd->bgrd", dlogits.astype(dtype), block.k, target)
            dk = product("bgrs,bgrd->bgsd", dlogits.astype(dtype), fresh_q, target)
            dv = product("bgrs,bgrd->bgsd", weights.astype(dtype), fresh_dout, target)
            terms = [dk + pad_to(dv, {3: dk.shape[3]})] if forward.v is None else [dk, dv]
            sums = [_add_keys(*pair, chunk, block.first) for pair in zip(state.sums, terms, strict=True)]
            return _Gradients(state.dq + dq, missed, sums)

        nothing = _Gradients(jnp.zeros(q.shape, jnp.float32), jnp.zeros_like(lse[..., 0]), sums)
        found = fold_blocks(keys, start, end, step, nothing)
        dq = as_queries(found.dq)
        if rounds:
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


class _Keys(NamedTuple):
    """The `KeySource` of a chunk. Keys that it does not see are 0 too, since the gradient multiplies them."""

    args: RangeAttentionArgs
    chunk: Chunk
    block_kv: int
    target: Target

    def first_of_block(self, key: Array) -> Array:
        return jnp.minimum(key, self.args.spec.keys - self.block_kv)  # The last block moves back to fit.

    def fetch(self, first: Array, in_range: Array) -> Block:
        args = self.args
        is_seen = in_range.any(1)[:, None, :, None]

        def fetch(x: Array) -> Array:
            keys = as_operand(_keys_at(x, self.chunk, first, self.block_kv).swapaxes(1, 2), self.target)
            return jnp.where(is_seen, keys, jnp.zeros((), keys.dtype))

        k = fetch(args.k)
        return Block(first, k, k[..., : args.value_dim] if args.v is None else fetch(args.v), in_range)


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
