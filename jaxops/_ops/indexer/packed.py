"""The paged indexers on packed queries, which they run as a padded batch of chunks."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.indexer import IndexerArgs, scale_labels
from jaxops._core.args.record import Record, ResultAxes, axes
from jaxops._core.pool import Pages, Pool
from jaxops._core.sizes import ceil_div
from jaxops._ops.indexer.forward import ForwardPlan
from jaxops._ops.indexer.kept import Found
from jaxops._ops.packed import PackedChunks, most_chunks
from jaxops._parallel.per_shard import run_per_shard


def batch_shape(tokens: int, sequences: int) -> tuple[int, int]:
    """The number of chunks, and their size.

    A chunk has the mean sequence's queries, and they share one reading of the keys. So there are fewer than
    two readings for each sequence, and fewer than two padded rows for each token, in any mix of lengths.
    """
    size = max(ceil_div(tokens, max(sequences, 1)), 1)
    return most_chunks(tokens, sequences, size), size


class _PackedArgs(Record):
    """Packed queries cannot be divided by sequence, so nothing else is."""

    q: Array = axes(lambda self: "tH" if self.weights is None else "t*")
    weights: Array | None = axes("t*")
    start: Array = axes("*", name="key_range_start")
    end: Array = axes("*", name="key_range_end")
    candidates: Array | None = axes("t")
    k: Pool = axes(lambda self: "lb*s" if self.k.own_pages else "lp*s", name="k_pages")
    page_table: Array = axes("**")
    layer: Array = axes("")
    k_scale: Pages | None = axes(lambda self: scale_labels(self.k_scale))
    starts: Array = axes("*", name="q_offsets")
    counts: Array = axes("*", name="q_lengths")

    @property
    def result_axes(self) -> ResultAxes:
        return ("tH", "tH") if self.weights is None else ("t", "t")


def select_keys(
    plan: ForwardPlan, run: Callable[[IndexerArgs], Found], args: IndexerArgs, starts: Array, counts: Array
) -> Found:
    """`args` has packed queries. Sequence `b` owns `counts[b]` of them, from `starts[b]`."""
    names = ("q", "weights", "start", "end", "candidates", "k", "page_table", "layer", "k_scale")
    selection, block_size = args.selection, args.block_size

    def on_shard(shard: _PackedArgs) -> Found:
        own = IndexerArgs(**{x: getattr(shard, x) for x in names}, selection=selection, block_size=block_size)
        return _select_in_chunks(run, own, shard.starts, shard.counts)

    packed = _PackedArgs(**{x: getattr(args, x) for x in names}, starts=starts, counts=counts)
    return run_per_shard(plan.operator.name, on_shard, packed, plan.implementation == "reference")


def _select_in_chunks(
    run: Callable[[IndexerArgs], Found], args: IndexerArgs, starts: Array, counts: Array
) -> Found:
    num_chunks, size = batch_shape(len(args.q), len(starts))
    chunks = PackedChunks.cut(starts, counts, size, num_chunks)
    padded = args.for_queries(chunks.padded).replace(
        start=chunks.padded_with_zeros(args.start),
        end=chunks.padded_with_zeros(args.end),
        page_table=args.k.local_table(args.page_table)[chunks.sequence],
    )
    place, live = chunks.places(len(args.q))
    scores, indices = (x.at[place].get(mode="clip") for x in run(padded))
    live = lax.expand_dims(live, range(1, scores.ndim))
    return jnp.where(live, scores, -jnp.inf), jnp.where(live, indices, -1)
