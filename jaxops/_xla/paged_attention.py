"""Paged attention as an online softmax over blocks of pages, with a trip count that follows the live tokens.

A CPU takes one sequence at a time and blocks small enough to stay in its cache between the gather and the
products. An accelerator takes the whole batch and larger blocks, since each trip costs it kernel launches.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.attention import PagedAttentionArgs, group_queries, ungroup_queries
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import ceil_div, pad_to
from jaxops._core.target import Target
from jaxops._xla.steps import gather_pieces, piece_of_page, product


@dataclasses.dataclass(frozen=True)
class Config:
    block_kv: int | None = setting("keys", None, (128, 256, 512, 1024, 4096))
    """The keys of one step. By default it depends on the device and the batch."""


class _Blocks(NamedTuple):
    queries: int
    piece: int
    """Tokens gathered as one slice: a page, or a part of a large page."""
    pieces: int


def _choose_blocks(args: PagedAttentionArgs, target: Target) -> _Blocks:
    on_cpu = target.platform == "cpu"
    batch, queries, heads, _ = args.q.shape
    page_size = args.k.layout.page_size
    queries = ceil_div(queries, ceil_div(queries, 128 if on_cpu else 512))
    keys = 256 if on_cpu else min(max((1 << 26) // (batch * heads * max(queries, 64)), 128), 4096)
    keys = config_for(Config, target).block_kv or keys
    piece = piece_of_page(keys, args.k, args.v)
    return _Blocks(queries, piece, max(min(keys, args.page_table.shape[1] * page_size) // piece, 1))


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    batch, queries, heads, _ = args.q.shape
    on_cpu = target.platform == "cpu"
    blocks = _choose_blocks(args, target)
    tiles = ceil_div(queries, blocks.queries)
    q = pad_to(args.q, {1: tiles * blocks.queries}).reshape(batch * tiles, blocks.queries, heads, -1)
    sequence, tile = jnp.divmod(jnp.arange(batch * tiles, dtype=jnp.int32), tiles)
    items = (group_queries(q, args.k.heads), sequence, tile * blocks.queries)

    attend = functools.partial(_attend_tile, args, blocks, target)
    out, lse = lax.map(lambda item: attend(*item), items, batch_size=None if on_cpu else batch)
    out, lse = (ungroup_queries(x, blocks.queries, heads) for x in (out, lse))
    return out.reshape(batch, -1, *out.shape[2:])[:, :queries], lse.reshape(batch, -1, heads)[:, :queries]


def _attend_tile(
    args: PagedAttentionArgs,
    blocks: _Blocks,
    target: Target,
    q: Array,
    sequence: Array,
    first_query: Array,
) -> tuple[Array, Array]:
    """Attends `q`, `[G, rows, D]`: one tile of one sequence's queries."""
    groups, rows, _ = q.shape
    ratio, keys = rows // blocks.queries, blocks.piece * blocks.pieces
    length, q_length = args.lengths[sequence], args.q_lengths[sequence]

    # Each row sees the positions [start, end).
    query = first_query + jnp.arange(rows, dtype=jnp.int32) // ratio
    end = length - q_length + query + 1 if args.masking.causal else jnp.full(rows, length)
    start = jnp.zeros_like(end) if args.masking.window is None else jnp.maximum(end - args.masking.window, 0)
    end = jnp.where(query < q_length, end, 0)
    lowest, highest = start[0], end.max()

    def attend_block(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, out = state
        position = block * keys + jnp.arange(keys, dtype=jnp.int32)
        entry, slot = jnp.divmod(position[:: blocks.piece], args.k.layout.page_size)
        page = args.page_table.at[sequence, entry].get(mode="clip")
        exists = jnp.repeat((page >= 0) & (page < args.k.pages), blocks.piece)
        needed = exists & (position >= lowest) & (position < highest)
        visible = exists[None] & (position[None] >= start[:, None]) & (position[None] < end[:, None])

        k = gather_pieces(args.k, args.layer, page, slot, blocks.piece)
        logits = product("grd,gsd->grs", q, k, target) * args.logit_scale[:, None, None]
        if args.masking.soft_cap is not None:
            logits = args.masking.soft_cap * jnp.tanh(logits / args.masking.soft_cap)
        logits = jnp.where(visible[None], logits, -jnp.inf)
        new_top = jnp.maximum(top, logits.max(-1))
        decay, weights = jnp.exp(top - new_top), jnp.exp(logits - new_top[..., None])

        v = gather_pieces(args.v, args.layer, page, slot, blocks.piece)
        v = jnp.where(needed[None, :, None], v, jnp.zeros((), v.dtype))
        out = out * decay[..., None] + product("grs,gsd->grd", weights.astype(q.dtype), v, target)
        return new_top, total * decay + weights.sum(-1), out

    # A finite floor keeps `top - new_top` defined while a row has seen nothing.
    top = jnp.full((groups, rows), jnp.finfo(jnp.float32).min)
    state = (top, jnp.zeros_like(top), jnp.zeros((groups, rows, args.v.layout.head_dim), jnp.float32))
    last_block = jnp.where(highest > lowest, ceil_div(highest, keys), 0)
    top, total, out = lax.fori_loop(lowest // keys, last_block, attend_block, state)

    sinks = jnp.tile(args.sinks.reshape(groups, ratio), (1, blocks.queries))
    lse = jnp.logaddexp(top + jnp.log(total), sinks)
    share = jnp.exp(top - jnp.maximum(top, sinks))
    factor = args.v_scale[:, None] * share / (total * share + jnp.exp(sinks - jnp.maximum(top, sinks)))
    return jnp.where((total == 0)[..., None], 0, out * factor[..., None]).astype(q.dtype), lse
