"""What the indexer's forward kernels share. They count keys by stored row, and a page may end in padding."""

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
    tile_queries: int,
    chunk_queries: int,
) -> tuple[Array, Array]:
    """For each chunk, `score` gives `[B, >= T, >= capacity]` ranks, and `select` takes their rows."""

    def index(part: IndexerArgs) -> tuple[Array, Array]:
        (sequences, queries), ranks = part.start.shape, score(part)
        ranges = pad_to(jnp.stack([part.start, part.end]), {2: ranks.shape[1]}).reshape(2, -1)
        results = select(ranks.reshape(-1, ranks.shape[2]), ranges)
        scores, indices = (x.reshape(sequences, -1, x.shape[1])[:, :queries] for x in results)
        return scores, indices

    most = min(_CHUNK_SCORES // args.capacity, chunk_queries)
    return args.in_chunks(index, *chunk_shape(args.q.shape, most, tile_queries))


def _stored_size(args: IndexerArgs) -> int:
    return args.k.layout.rows * args.k.layout.fold


def tile_ranges(args: IndexerArgs, queries: int, keys: int) -> Array:
    """`[2, B, tiles of queries]`: the tiles `[first, stop)` of `keys` stored rows that each needs."""
    (batch, count), page_size = args.start.shape, args.k.layout.page_size
    start, end = args.start, args.end
    if spare := _stored_size(args) - page_size:
        start, end = start + start // page_size * spare, end + jnp.maximum(end - 1, 0) // page_size * spare
    start, end = (pad_to(x, {1: round_up(count, queries)}).reshape(batch, -1, queries) for x in (start, end))
    return jnp.stack(tile_range(start, end, keys))


def scales(args: IndexerArgs, width: int) -> Array | None:
    """`k_scale` by stored row, `[B, width]`."""
    if args.k_scale is None:
        return None
    pages = pad_to(args.k_scale.reshape(*args.page_table.shape, -1), {2: _stored_size(args)})
    return pad_to(pages.reshape(len(pages), -1), {1: width})


def by_position(x: Array, args: IndexerArgs) -> Array:
    """`[..., stored rows]` as `[..., >= capacity]`."""
    pages, page_size, stored = args.page_table.shape[1], args.k.layout.page_size, _stored_size(args)
    if pages == 1 or stored == page_size:
        return x
    return (
        x[..., : pages * stored]
        .reshape(*x.shape[:-1], pages, stored)[..., :page_size]
        .reshape(*x.shape[:-1], -1)
    )
