"""`paged_lightning_indexer` on packed queries, which it runs as a padded batch of chunks."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.args.top_k import Selection
from jaxops._core.pool import Pages, Pool
from jaxops._core.sizes import ceil_div
from jaxops._ops.indexer.lightning import ForwardPlan
from jaxops._ops.masks import visible_keys
from jaxops._ops.packed import PackedChunks, most_chunks


def batch_shape(tokens: int, sequences: int) -> tuple[int, int]:
    """The number of chunks, and their size.

    A chunk has the mean sequence's queries, and they share one reading of the keys. So there are fewer than
    two readings for each sequence, and fewer than two padded rows for each token, in any mix of lengths.
    """
    size = max(ceil_div(tokens, max(sequences, 1)), 1)
    return most_chunks(tokens, sequences, size), size


def select_keys(
    plan: ForwardPlan,
    selection: Selection,
    causal: bool,
    q: Array,
    weights: Array,
    keys: tuple[Pool, Array, Array, Pages | None],
    lengths: Array,
    rows: tuple[Array, Array],
    key_range: tuple[Array, Array] | None,
) -> tuple[Array, Array]:
    """`keys` is the pool, the table, the layer and the scales; `rows` is each sequence's start and count."""
    k, page_table, _, _ = keys
    shape = (len(q), selection.k)
    if 0 in (*shape, page_table.size, k.data.size):
        return jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
    # Packed queries cannot be divided by sequence, so nothing else is.
    select = plan.per_shard(
        functools.partial(_select_in_chunks, plan, selection, causal),
        ("t", "t"),
        q="t*",
        weights="t*",
        k_pages="lb*s" if k.own_pages else "lp*s",
        page_table="**",
        layer="",
        k_scale="lp",
        lengths="*",
        q_offsets="*",
        q_lengths="*",
        key_range_start="*",
        key_range_end="*",
    )
    limits = (None, None) if key_range is None else (jnp.broadcast_to(x, shape[:1]) for x in key_range)
    scores, indices = select(q, weights, *keys, lengths, *rows, *limits)
    return scores, indices


def _select_in_chunks(
    plan: ForwardPlan,
    selection: Selection,
    causal: bool,
    q: Array,
    weights: Array,
    k: Pool,
    page_table: Array,
    layer: Array,
    k_scale: Pages | None,
    lengths: Array,
    starts: Array,
    counts: Array,
    first_key: Array | None,
    end_key: Array | None,
) -> tuple[Array, Array]:
    num_chunks, size = batch_shape(len(q), len(starts))
    chunks = PackedChunks.cut(starts, counts, size, num_chunks)
    lengths = lengths[chunks.sequence] - (chunks.later if causal else 0)
    key_range = None
    if first_key is not None and end_key is not None:
        key_range = (chunks.padded(first_key), chunks.padded(end_key))
    args = IndexerArgs(
        chunks.padded(q),
        chunks.padded(weights),
        *visible_keys(size, chunks.q_lengths, lengths, causal, key_range),
        k,
        k.local_table(page_table)[chunks.sequence],
        layer,
        k_scale,
        selection,
    )
    place, live = chunks.places(len(q))
    scores, indices = (x.at[place].get(mode="clip") for x in plan.run_on_one_device(args))
    return jnp.where(live[:, None], scores, -jnp.inf), jnp.where(live[:, None], indices, -1)
