"""Paged attention as an online softmax over blocks of pages, over the stored tokens only.

A CPU takes one sequence at a time and blocks small enough to stay in its cache between the gather and the
products. An accelerator takes the whole batch and larger blocks, since each trip costs it kernel launches.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.attention import PagedAttentionArgs, group_queries, ungroup_queries
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import ceil_div, ceil_pow2, pad_to
from jaxops._core.target import Target
from jaxops._xla.steps import gather_pieces, piece_of_page, product


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int | None = setting(None, (128, 256, 512, 1024, 4096))
    """The keys of one step. By default it depends on the device and the batch."""


class _Blocks(NamedTuple):
    block_q: int
    piece: int
    """Tokens gathered as one slice: a page, or a part of a large page."""
    pieces: int


def _choose_blocks(args: PagedAttentionArgs, target: Target) -> _Blocks:
    on_cpu = target.platform == "cpu"
    batch, num_queries, heads, _ = args.q.shape
    most_queries = (256 if heads <= 12 else 128) if on_cpu else 512
    block_q = ceil_div(num_queries, ceil_div(num_queries, most_queries))
    block_kv = 256 if on_cpu else min(max((1 << 26) // (batch * heads * max(block_q, 64)), 128), 4096)
    if args.masking.window is not None:  # No step is much longer than all that a tile sees.
        block_kv = min(block_kv, max(ceil_pow2(args.masking.window + block_q), 64))
    block_kv = config_for(Config, target).keys or block_kv
    piece = piece_of_page(block_kv, args.k, args.values)
    capacity = args.page_table.shape[1] * args.k.layout.page_size
    return _Blocks(block_q, piece, max(min(block_kv, capacity) // piece, 1))


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    batch, queries, heads, _ = args.q.shape
    on_cpu = target.platform == "cpu"
    blocks = _choose_blocks(args, target)
    tiles = ceil_div(queries, blocks.block_q)

    def by_tile(x: Array) -> Array:
        return pad_to(x, {1: tiles * blocks.block_q}).reshape(batch * tiles, blocks.block_q, *x.shape[2:])

    sequence = jnp.arange(batch * tiles, dtype=jnp.int32) // tiles
    masks = jax.tree.map(by_tile, (*args.visible_range(), args.tree_mask))
    items = (group_queries(by_tile(args.q), args.k.heads), sequence, *masks)

    attend = functools.partial(_attend_tile, args, blocks, target)
    out, lse = lax.map(lambda item: attend(*item), items, batch_size=None if on_cpu else batch)
    out, lse = (ungroup_queries(x, blocks.block_q, heads) for x in (out, lse))
    return out.reshape(batch, -1, *out.shape[2:])[:, :queries], lse.reshape(batch, -1, heads)[:, :queries]


def _attend_tile(
    args: PagedAttentionArgs,
    blocks: _Blocks,
    target: Target,
    q: Array,
    sequence: Array,
    start: Array,
    end: Array,
    tree_mask: Array | None,
) -> tuple[Array, Array]:
    """Attends `q`, `[G, rows, D]`: one tile of one sequence's queries, which see `[start, end)`."""
    groups, num_rows, _ = q.shape
    ratio = num_rows // blocks.block_q
    block_kv = blocks.piece * blocks.pieces
    lowest = jnp.where(end > start, start, jnp.iinfo(jnp.int32).max).min()
    highest = end.max()

    def attend_block(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        running_max, denominator, out = state
        position = block * block_kv + jnp.arange(block_kv, dtype=jnp.int32)
        entry, slot = jnp.divmod(position[:: blocks.piece], args.k.layout.page_size)
        page = args.page_table.at[sequence, entry].get(mode="clip")
        exists = jnp.repeat((page >= 0) & (page < args.k.pages), blocks.piece)
        needed = exists & (position >= lowest) & (position < highest)
        visible = exists[None] & (position[None] >= start[:, None]) & (position[None] < end[:, None])
        if tree_mask is not None:
            step_row = position - (args.lengths[sequence] - args.q_lengths[sequence])
            visible &= (step_row < 0)[None] | jnp.take(tree_mask, step_row, 1, mode="clip")
        visible = jnp.repeat(visible, ratio, 0)

        k = gather_pieces(args.k, args.layer, page, slot, blocks.piece)
        logits = product("grd,gsd->grs", q, k, target) * args.logit_scale[:, None, None]
        if args.masking.soft_cap is not None:
            logits = args.masking.soft_cap * jnp.tanh(logits / args.masking.soft_cap)
        logits = jnp.where(visible[None], logits, -jnp.inf)
        new_max = jnp.maximum(running_max, logits.max(-1))
        rescale = jnp.exp(running_max - new_max)
        weights = jnp.exp(logits - new_max[..., None])

        if args.v is None:
            v = k[..., : args.value_dim]
        else:
            v = gather_pieces(args.v, args.layer, page, slot, blocks.piece)
        v = jnp.where(needed[None, :, None], v, jnp.zeros((), v.dtype))
        out = out * rescale[..., None] + product("grs,gsd->grd", weights.astype(q.dtype), v, target)
        return new_max, denominator * rescale + weights.sum(-1), out

    # A finite floor keeps `running_max - new_max` defined while a row has seen nothing.
    running_max = jnp.full((groups, num_rows), jnp.finfo(jnp.float32).min)
    state = (
        running_max,
        jnp.zeros_like(running_max),
        jnp.zeros((groups, num_rows, args.value_dim), jnp.float32),
    )
    last_block = jnp.where(highest > lowest, ceil_div(highest, block_kv), 0)
    running_max, denominator, out = lax.fori_loop(lowest // block_kv, last_block, attend_block, state)

    sinks = jnp.tile(args.sinks.reshape(groups, ratio), (1, blocks.block_q))
    lse = jnp.logaddexp(running_max + jnp.log(denominator), sinks)
    share = jnp.exp(running_max - jnp.maximum(running_max, sinks))
    factor = (
        args.v_scale[:, None]
        * share
        / (denominator * share + jnp.exp(sinks - jnp.maximum(running_max, sinks)))
    )
    return jnp.where((denominator == 0)[..., None], 0, out * factor[..., None]).astype(q.dtype), lse
