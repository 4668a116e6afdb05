"""The indexer over chunks of queries, each scored a block of keys at a time, over its visible keys only.

A CPU takes blocks whose products stay in its cache between the matmul and the sum over heads. An
accelerator takes larger ones, since each trip costs it kernel launches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.indexer import IndexerArgs, tile_range
from jaxops._core.args.top_k import Selection
from jaxops._core.chunks import chunk_shape
from jaxops._core.config import config_for, setting
from jaxops._core.pool import Pages, Pool
from jaxops._core.ranks import HIDDEN, rank, unrank
from jaxops._core.sizes import ceil_div, round_up
from jaxops._core.target import Target
from jaxops._xla.steps import as_operand, gather_pieces, piece_of_page, product
from jaxops._xla.top_k import select


@dataclasses.dataclass(frozen=True)
class Config:
    keys: int | None = setting(None, (512, 2048, 8192))
    """The keys of one step. By default it depends on the device and the chunk."""


def lightning_indexer(args: IndexerArgs, target: Target) -> tuple[Array, Array]:
    heads = args.q.shape[2]
    on_cpu = target.platform == "cpu"
    most_scores, most_rows, most_products = (
        (1 << 22, 2048, 1 << 19) if on_cpu else (1 << 25, 1 << 15, 1 << 26)
    )
    most_queries = max(min(most_scores // args.capacity, most_rows // heads), 1)
    sequences, queries = chunk_shape(args.q.shape, most_queries)
    sequences = 1 if on_cpu else sequences
    keys = min(max(most_products // (sequences * queries * heads), 64), 8192 if on_cpu else 16384)
    keys = config_for(Config, target).keys or keys

    page = args.k.layout
    if args.page_table.shape[1] == 1 and page.page_size > keys and page.rows == page.page_size:
        piece = keys  # In a sequence's only page a piece may end anywhere.
    else:
        piece = piece_of_page(keys, args.k)
    pieces = max(min(keys, args.capacity) // piece, 1)
    index = functools.partial(_index_chunk, args.selection, piece, pieces, target)
    return args.in_chunks(index, sequences, queries)


def _index_chunk(
    selection: Selection, piece: int, pieces: int, target: Target, part: IndexerArgs
) -> tuple[Array, Array]:
    sequences, queries = part.start.shape
    keys = piece * pieces
    page_size = part.k.layout.page_size
    first, stop = tile_range(part.start, part.end, keys)
    q = as_operand(part.q, target)

    def score(block: Array, first: Array, table: Array, q: Array, weights: Array) -> Array:
        position = (first + block) * keys + jnp.arange(pieces, dtype=jnp.int32) * piece
        entry, slot = jnp.divmod(position, page_size)
        page = table.at[entry].get(mode="clip")
        k = gather_pieces(part.k, part.layer, page, slot, piece)[0]
        if page_size % piece:  # The last piece was moved back to fit.
            k = jnp.roll(k, jnp.minimum(page_size - piece - slot[0], 0), 0)
        scores = (jnp.maximum(product("thd,sd->ths", q, k, target), 0) * weights[..., None]).sum(1)
        if part.k_scale is not None:
            slots = slot[:, None] + jnp.arange(piece, dtype=jnp.int32)[None]
            scores *= _gather_scales(part.k_scale, part.layer, page[:, None], slots).reshape(1, keys)
        exists = jnp.repeat((page >= 0) & (page < part.k.pages), piece)
        return jnp.where(exists[None], rank(scores), HIDDEN)

    def score_block(block: Array, ranks: Array) -> Array:
        operands = (first, part.page_table, q, part.weights.astype(jnp.float32))
        scored = _each(functools.partial(score, block), *operands)
        return lax.dynamic_update_slice_in_dim(ranks, scored, block * keys, 2, allow_negative_indices=False)

    # Column 0 is the first key of each sequence's first block.
    blocks = (stop - first).max()
    width = round_up(part.capacity, keys)
    ranks = lax.fori_loop(0, blocks, score_block, lax.empty((sequences, queries, width), jnp.int32))
    origin = (first * keys)[:, None, None]

    def select_within(width: int) -> tuple[Array, Array]:
        key = origin + jnp.arange(width, dtype=jnp.int32)[None, None]
        visible = (key >= part.start[..., None]) & (key < part.end[..., None])
        return select(lax.collapse(jnp.where(visible, ranks[..., :width], HIDDEN), 0, 2), selection, target)

    # The selection's time follows its static width, so there are a few to choose from.
    widths = sorted({min(max(ceil_div(width, n), selection.k, keys), width) for n in (1, 2, 8, 64)})
    choice = (blocks * keys > jnp.array(widths, jnp.int32)).sum()
    best = lax.switch(choice, [functools.partial(select_within, width) for width in widths])
    best, indices = (x.reshape(sequences, queries, -1) for x in best)
    return jnp.where(indices >= 0, unrank(best), -jnp.inf), jnp.where(indices >= 0, indices + origin, -1)


def _gather_scales(k_scale: Pages, layer: Array, page: Array, slot: Array) -> Array:
    if isinstance(k_scale, Pool):
        scales = k_scale.layout.decode(k_scale.data.at[layer, page, 0, slot].get(mode="clip"))
    else:
        scales = k_scale.at[layer, page, slot].get(mode="clip")
    return scales.astype(jnp.float32)


def _each(fn: Callable[..., Array], *operands: Any) -> Array:
    """`vmap`, except that one sequence keeps its slices, which `vmap` would turn into gathers."""
    if len(operands[0]) > 1:
        return jax.vmap(fn)(*operands)
    return fn(*jax.tree.map(lambda x: x[0], operands))[None]
