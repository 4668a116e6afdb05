"""The indexer over each query's `candidates`, around an implementation's scores of their keys.

A *slot* is one key of one candidate. Nothing here has a size that follows the sequence's length.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.block_ranks import Select
from jaxops._core.chunks import chunk_shape
from jaxops._core.key_lists import KeyLists, locate
from jaxops._core.pool import Pages, Pool
from jaxops._core.ranks import HIDDEN, rank


class Ranker(NamedTuple):
    """How an implementation ranks listed keys."""

    rank_slots: Callable[[IndexerArgs], Array]
    """`[B, T, slots]`, with `HIDDEN` for a key that the query does not see."""
    most_slots: int
    """How many it is given at a time."""

    def chunk(self, args: IndexerArgs) -> tuple[int, int]:
        return chunk_shape(args.q.shape, max(self.most_slots // num_slots(args), 1))


def num_slots(args: IndexerArgs) -> int:
    assert args.candidates is not None
    return args.candidates.shape[2] * args.block_size


def positions_of(args: IndexerArgs) -> Array:
    """`[B, T, slots]`, with -1 for a key outside the query's range."""
    assert args.candidates is not None
    return KeyLists(
        args.candidates, args.block_size, jnp.stack([args.start, args.end], 2), args.capacity
    ).keys()


class Places(NamedTuple):
    """Where each slot's key lies."""

    page: Array
    """-1 if the query does not see it."""
    offset: Array

    @classmethod
    def of(cls, args: IndexerArgs) -> Self:
        return cls(*locate(positions_of(args), args.page_table, args.k))

    def ranks(self, args: IndexerArgs, scores: Array) -> Array:
        """Those of the slots' scores, which lack their keys' scales."""
        if args.k_scale is not None:
            scores *= gather_scales(args.k_scale, args.layer, self.page, self.offset)
        return jnp.where(self.page >= 0, rank(scores), HIDDEN)


def gather_scales(k_scale: Pages, layer: Array, page: Array, offset: Array) -> Array:
    if isinstance(k_scale, Pool):
        rows = k_scale.data.at[layer, page, 0, offset].get(mode="clip")
        return k_scale.layout.decode(rows)[..., 0].astype(jnp.float32)
    return k_scale.at[layer, page, offset].get(mode="clip").astype(jnp.float32)


def select_keys(args: IndexerArgs, ranker: Ranker, select: Select) -> tuple[Array, Array]:
    """The candidates rise, so a tie between slots falls as one between their keys."""

    def select_in(part: IndexerArgs) -> tuple[Array, Array]:
        assert part.candidates is not None
        ranks = ranker.rank_slots(part).reshape(part.start.size, -1)
        whole = jnp.broadcast_to(jnp.array([[0], [ranks.shape[1]]], jnp.int32), (2, len(ranks)))
        scores, slots = (x.reshape(*part.start.shape, -1) for x in select(ranks, whole))
        entry, offset = jnp.divmod(jnp.maximum(slots, 0), part.block_size)
        keys = jnp.take_along_axis(part.candidates, entry, 2) * part.block_size + offset
        return scores, jnp.where(slots >= 0, keys, -1)

    return args.in_chunks(select_in, *ranker.chunk(args))


def best_keys(args: IndexerArgs, ranker: Ranker) -> Array:
    """`[B, T, C]`: each candidate's first key with its best score, or -1. They may be in any order."""

    def find(part: IndexerArgs) -> Array:
        assert part.candidates is not None
        ranks = ranker.rank_slots(part).reshape(*part.candidates.shape, -1)
        keys = part.candidates * part.block_size + ranks.argmax(3).astype(jnp.int32)
        return jnp.where(ranks.max(3) > HIDDEN, keys, -1)

    return args.in_chunks(find, *ranker.chunk(args))
