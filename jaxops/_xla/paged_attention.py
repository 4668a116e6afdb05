"""Paged attention as `flash`'s loop over blocks of pages, over the stored tokens only.

A CPU takes one sequence at a time and blocks small enough to stay in its cache between the gather and the
products. An accelerator takes the whole batch and larger blocks, since each trip costs it kernel launches.

XLA orders a product's sums by its shape. So for `batch_invariant()` every tile and block has one shape, and
runs alone. Blocks start at multiples of their size, and one that a row does not see leaves its sums as they
are.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.attention import PagedAttentionArgs, group_queries, ungroup_queries
from jaxops._core.config import config_for, setting
from jaxops._core.pool import Pool
from jaxops._core.scaled_rows import from_codes
from jaxops._core.sizes import ceil_div, ceil_pow2, pad_to
from jaxops._core.target import Target
from jaxops._xla.flash import Block, Queries
from jaxops._xla.steps import piece_of_page


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int | None = setting(None, (128, 256, 512, 1024, 4096))
    """The keys of one step. By default it depends on the device and the batch."""


class _Blocks(NamedTuple):
    block_q: int
    piece: int
    """Tokens gathered as one slice: a page, or a part of a large page."""
    pieces: int


def _fixed_blocks(args: PagedAttentionArgs, target: Target) -> _Blocks:
    rows, keys = (16, 256) if target.platform == "cpu" else (128, 1024)
    block_kv = config_for(Config, target).keys or keys
    piece = piece_of_page(block_kv, args.k, args.values)
    return _Blocks(ceil_div(rows, args.q.shape[2] // args.k.heads), piece, max(block_kv // piece, 1))


def _choose_blocks(args: PagedAttentionArgs, target: Target) -> _Blocks:
    on_cpu = target.platform == "cpu"
    batch, num_queries, heads, _ = args.q.shape
    most_queries = (256 if heads <= 12 else 128) if on_cpu else 512
    block_q = ceil_div(num_queries, ceil_div(num_queries, most_queries))
    block_kv = 256 if on_cpu else min(max((1 << 26) // (batch * heads * max(block_q, 64)), 128), 4096)
    if (
        args.rule is not None and args.rule.window is not None
    ):  # No step is much longer than all that a tile sees.
        block_kv = min(block_kv, max(ceil_pow2(args.rule.window + block_q), 64))
    block_kv = config_for(Config, target).keys or block_kv
    piece = piece_of_page(block_kv, args.k, args.values)
    capacity = args.page_table.shape[1] * args.k.layout.page_size
    return _Blocks(block_q, piece, max(min(block_kv, capacity) // piece, 1))


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    batch, queries, heads, _ = args.q.shape
    one_by_one = target.platform == "cpu" or target.batch_invariant
    blocks = (_fixed_blocks if target.batch_invariant else _choose_blocks)(args, target)
    tiles = ceil_div(queries, blocks.block_q)

    def by_tile(x: Array) -> Array:
        return pad_to(x, {1: tiles * blocks.block_q}).reshape(batch * tiles, blocks.block_q, *x.shape[2:])

    def attend(tile: tuple[Array, Array, Array, Array, Array | None]) -> tuple[Array, Array]:
        q, sequence, start, end, tree_mask = tile
        sinks = jnp.tile(args.sinks.reshape(args.k.heads, -1), (1, blocks.block_q))[..., None]
        rows = Queries(q, args.logit_scale[:, None, None], args.soft_cap, target)
        out, lse = rows.attend(_Pages(args, blocks, sequence, tree_mask), start, end, sinks, args.value_dim)
        return (out * args.v_scale[:, None, None]).astype(q.dtype), lse

    sequence = jnp.arange(batch * tiles, dtype=jnp.int32) // tiles
    masks = jax.tree.map(by_tile, (args.start, args.end, args.tree_mask))
    items = (group_queries(by_tile(args.q), args.k.heads), sequence, *masks)
    out, lse = lax.map(attend, items, batch_size=None if one_by_one else batch)
    out, lse = (ungroup_queries(x, blocks.block_q, heads) for x in (out, lse))
    return out.reshape(batch, -1, *out.shape[2:])[:, :queries], lse.reshape(batch, -1, heads)[:, :queries]


class _Pages(NamedTuple):
    """The `KeySource` of one tile of one sequence's queries."""

    args: PagedAttentionArgs
    blocks: _Blocks
    sequence: Array
    tree_mask: Array | None

    @property
    def block_kv(self) -> int:
        return self.blocks.piece * self.blocks.pieces

    def first_of_block(self, key: Array) -> Array:
        return key - lax.rem(key, jnp.int32(self.block_kv))

    def fetch(self, first: Array, in_range: Array) -> Block:
        args, piece = self.args, self.blocks.piece
        position = first + jnp.arange(self.block_kv, dtype=jnp.int32)
        entry, slot = jnp.divmod(position[::piece], args.k.layout.page_size)
        page = args.page_table.at[self.sequence, entry].get(mode="clip")
        visible = in_range & jnp.repeat((page >= 0) & (page < args.k.pages), piece)[None]
        is_seen = visible.any(0)[None, :, None]
        if self.tree_mask is not None:
            step_row = position - args.step_starts[self.sequence]
            visible &= (step_row < 0)[None] | jnp.take(self.tree_mask, step_row, 1, mode="clip")

        def gather(pool: Pool, scales: Pool | None = None) -> Array:
            tokens = pool.read_pieces(args.layer, page, slot, piece)
            return tokens if scales is None else from_codes(tokens, gather(scales))

        k = gather(args.k, args.k_scales)
        v = k[..., : args.value_dim] if args.v is None else gather(args.v, args.v_scales)
        return Block(first, k, jnp.where(is_seen, v, jnp.zeros((), v.dtype)), visible)
