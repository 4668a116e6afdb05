"""`paged_lightning_indexer` on packed queries, which it runs as a padded batch of chunks."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.args.top_k import Selection
from jaxops._core.pool import Pages, Pool
from jaxops._core.sizes import ceil_div
from jaxops._ops.indexer.lightning import ForwardPlan
from jaxops._ops.packed import PackedChunks, most_chunks


def batch_shape(tokens: int, sequences: int) -> tuple[int, int]:
    """The number of chunks, and their size.

    A chunk has the mean sequence's queries, and they share one reading of the keys. So there are fewer than
    two readings for each sequence, and fewer than two padded rows for each token, in any mix of lengths.
    """
    size = max(ceil_div(tokens, max(sequences, 1)), 1)
    return most_chunks(tokens, sequences, size), size


def select_keys(plan: ForwardPlan, args: IndexerArgs, starts: Array, counts: Array) -> tuple[Array, Array]:
    """`args` has packed queries. Sequence `b` owns `counts[b]` of them, from `starts[b]`."""
    # Packed queries cannot be divided by sequence, so nothing else is.
    select = plan.per_shard(
        functools.partial(_select_in_chunks, plan, args.selection),
        ("t", "t"),
        q="t*",
        weights="t*",
        key_range_start="*",
        key_range_end="*",
        k_pages="lb*s" if args.k.own_pages else "lp*s",
        page_table="**",
        layer="",
        k_scale="lp",
        q_offsets="*",
        q_lengths="*",
    )
    keys = (args.k, args.page_table, args.layer, args.k_scale)
    scores, indices = select(args.q, args.weights, args.start, args.end, *keys, starts, counts)
    return scores, indices


def _select_in_chunks(
    plan: ForwardPlan,
    selection: Selection,
    q: Array,
    weights: Array,
    start: Array,
    end: Array,
    k: Pool,
    page_table: Array,
    layer: Array,
    k_scale: Pages | None,
    starts: Array,
    counts: Array,
) -> tuple[Array, Array]:
    num_chunks, size = batch_shape(len(q), len(starts))
    chunks = PackedChunks.cut(starts, counts, size, num_chunks)
    args = IndexerArgs(
        q=chunks.padded(q),
        weights=chunks.padded(weights),
        start=chunks.padded_with_zeros(start),
        end=chunks.padded_with_zeros(end),
        k=k,
        page_table=k.local_table(page_table)[chunks.sequence],
        layer=layer,
        k_scale=k_scale,
        selection=selection,
    )
    place, live = chunks.places(len(q))
    scores, indices = (x.at[place].get(mode="clip") for x in plan.run_on_one_device(args))
    return jnp.where(live[:, None], scores, -jnp.inf), jnp.where(live[:, None], indices, -1)
