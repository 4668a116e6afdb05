"""From the ranks that an implementation finds to an indexer's best blocks.

A *unit* is some consecutive keys that lie in one block and in one of the implementation's tiles. Its rank is
the best among the keys that a query sees of it.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.chunks import chunk_shape
from jaxops._core.ranks import HIDDEN
from jaxops._core.sizes import ceil_div, pad_to

Select = Callable[[Array, Array], tuple[Array, Array]]
"""Gives the best of each row of ranks within its range, which are `[rows, N]` and `[2, rows]`."""


def select_blocks(
    args: IndexerArgs,
    unit: int,
    rank_units: Callable[[IndexerArgs], Array],
    select: Select,
    most_rows: int,
    multiple: int = 1,
) -> tuple[Array, Array]:
    """Runs the indexer over about `most_rows` heads of queries at a time, in multiples of `multiple`.

    `rank_units` gets each head as a query, and gives `[B, T, >= units]` ranks. They need be defined only
    where the query sees a key.
    """
    per_block, blocks = args.block_size // unit, ceil_div(args.capacity, args.block_size)

    def select_in(part: IndexerArgs) -> tuple[Array, Array]:
        ranks = rank_units(part)[..., : blocks * per_block]
        if per_block > 1:
            first_key = jnp.arange(ranks.shape[2], dtype=jnp.int32)[None, None] * unit
            is_seen = (first_key + unit > part.start[..., None]) & (first_key < part.end[..., None])
            ranks = pad_to(jnp.where(is_seen, ranks, HIDDEN), {2: blocks * per_block}, HIDDEN)
            ranks = ranks.reshape(*ranks.shape[:2], blocks, per_block).max(3)
        ranges = jnp.stack([part.start // args.block_size, ceil_div(part.end, args.block_size)])
        scores, indices = select(ranks.reshape(-1, blocks), ranges.reshape(2, -1))
        return scores.reshape(*part.start.shape, -1), indices.reshape(*part.start.shape, -1)

    rows = args.head_by_head()
    scores, indices = rows.in_chunks(select_in, *chunk_shape(rows.q.shape, max(most_rows, 1), multiple))
    return scores.reshape(*args.q.shape[:3], -1), indices.reshape(*args.q.shape[:3], -1)
