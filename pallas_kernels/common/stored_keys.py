"""The steps that the indexer's GPU and TPU forward kernels share.

Those kernels count keys by stored row and not by position, since a page may end in padding.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs, tile_range
from jaxops._core.chunks import chunk_shape
from jaxops._core.sizes import pad_to, round_up

_CHUNK_SCORES = 1 << 27  # 512 MiB.


def score_and_select(
    args: IndexerArgs,
    score: Callable[[IndexerArgs], Array],
    select: Callable[[Array, Array], tuple[Array, Array]],
    block_q: int,
    chunk_queries: int,
) -> tuple[Array, Array]:
    """Runs the indexer a chunk of queries at a time, which bounds the memory that the scores take.

    `score` returns a chunk's `[B, >= T, >= capacity]` ranks, and `select` picks the best of each row.
    """

    def index(part: IndexerArgs) -> tuple[Array, Array]:
        num_sequences, num_queries = part.start.shape
        ranks = score(part)
        ranges = pad_to(jnp.stack([part.start, part.end]), {2: ranks.shape[1]}).reshape(2, -1)
        results = select(ranks.reshape(-1, ranks.shape[2]), ranges)
        scores, indices = (x.reshape(num_sequences, -1, x.shape[1])[:, :num_queries] for x in results)
        return scores, indices

    max_queries = min(_CHUNK_SCORES // args.capacity, chunk_queries)
    return args.in_chunks(index, *chunk_shape(args.q.shape, max_queries, block_q))


def _stored_size(args: IndexerArgs) -> int:
    """Returns how many tokens a page has room for, its padding included."""
    return args.k.layout.rows * args.k.layout.fold


def stored_ranges(args: IndexerArgs) -> tuple[Array, Array]:
    """Returns each query's start and end, counted in stored rows."""
    page_size = args.k.layout.page_size
    start, end = args.start, args.end
    if spare := _stored_size(args) - page_size:
        return start + start // page_size * spare, end + jnp.maximum(end - 1, 0) // page_size * spare
    return start, end


def unit_of(args: IndexerArgs, block_kv: int) -> int:
    """Returns how many stored rows surely lie in one block and one tile, and are all or none padding."""
    has_gaps = args.page_table.shape[1] > 1 and _stored_size(args) != args.k.layout.page_size
    return math.gcd(args.block_size, block_kv, args.k.layout.page_size if has_gaps else 0)


def tile_ranges(args: IndexerArgs, block_q: int, block_kv: int) -> Array:
    """Returns the key tiles `[first, stop)` that each tile of queries sees, as `[2, B, query tiles]`."""
    batch, num_queries = args.start.shape
    start, end = (
        pad_to(x, {1: round_up(num_queries, block_q)}).reshape(batch, -1, block_q)
        for x in stored_ranges(args)
    )
    return jnp.stack(tile_range(start, end, block_kv))


def scales(args: IndexerArgs, width: int) -> Array | None:
    """Returns `k_scale` indexed by stored row, as `[B, width]`."""
    if (k_scale := args.scales_by_position()) is None:
        return None
    pages = pad_to(k_scale.reshape(*args.page_table.shape, -1), {2: _stored_size(args)})
    return pad_to(pages.reshape(len(pages), -1), {1: width})


def by_position(x: Array, args: IndexerArgs, unit: int = 1) -> Array:
    """Drops the pages' padding, which turns `[..., stored rows]` into `[..., >= capacity]`, both in units."""
    pages = args.page_table.shape[1]
    if pages == 1 or _stored_size(args) == args.k.layout.page_size:
        return x
    page_size, stored = args.k.layout.page_size // unit, _stored_size(args) // unit
    return (
        x[..., : pages * stored]
        .reshape(*x.shape[:-1], pages, stored)[..., :page_size]
        .reshape(*x.shape[:-1], -1)
    )
