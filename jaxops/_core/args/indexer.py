"""The arguments of the indexers, of keys and of blocks, and of their gradients."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import Record, ResultAxes, axes, static
from jaxops._core.args.top_k import Selection
from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.pool import PageLayout, Pages, Pool

Result = TypeVar("Result")


class IndexerSpec(NamedTuple):
    """What a kernel is told of a forward call, to say if it supports it."""

    q: jax.ShapeDtypeStruct
    k: PageLayout
    max_pages: int
    selection: Selection
    pool_pages: int
    """The pages of all layers. Keys that are not paged have one for each sequence."""
    block_size: int = 1
    listed: int | None = None
    """How many keys each query's `candidates` stand for, if it has any."""


def _query_labels(args: "IndexerArgs | UnpagedIndexerArgs") -> str:
    """A sum over heads needs them all, so they are gathered. An indexer of blocks keeps its heads apart."""
    return "BTH" if args.weights is None else "BT*"


def _result_labels(args: "IndexerArgs | UnpagedIndexerArgs") -> ResultAxes:
    return ("BTH", "BTH") if args.weights is None else ("BT", "BT")


def scale_labels(k_scale: Pages | None) -> str:
    return "lp*s" if isinstance(k_scale, Pool) else "lps"


class IndexerArgs(Record):
    """No array is empty. Keys that are not paged are one page for each sequence."""

    q: Array = axes(_query_labels)
    """`[B, T, H, D]`."""
    weights: Array | None = axes("BT*")
    """None in an indexer of blocks, where each head scores by its bare product."""
    start: Array = axes("BT", name="key_range")
    """A query sees the keys `[start, end)`, within the table; `[0, 0)` if it sees none."""
    end: Array = axes("BT", name="key_range's end")
    k: Pool = axes(lambda self: "lB*s" if self.k.own_pages else "lp*s", name="k_pages")
    page_table: Array = axes("B*")
    """Pages may be missing."""
    layer: Array = axes("")
    k_scale: Pages | None = axes(lambda self: scale_labels(self.k_scale))
    """A factor for each key of `k`: a pool with one head of size 1, or `[layers, pages, page_size]`."""
    selection: Selection = static()
    candidates: Array | None = axes("BT", default=None)
    """`[B, T, C]`: the only blocks whose keys are scored. An implementation gets distinct ones that rise."""
    block_size: int = static(default=1)
    """The keys of a candidate, or of a block that is selected. It is at most the capacity."""

    @property
    def result_axes(self) -> ResultAxes:
        return _result_labels(self)

    @property
    def selects_blocks(self) -> bool:
        """Whether each head selects blocks by its own products. Otherwise the heads' sum selects keys."""
        return self.weights is None

    @property
    def head_weights(self) -> Array:
        assert self.weights is not None
        return self.weights.astype(jnp.float32)

    def on_one_device(self) -> Self:
        return self.replace(page_table=self.k.local_table(self.page_table))

    @property
    def capacity(self) -> int:
        return self.page_table.shape[1] * self.k.layout.page_size

    def scales_by_position(self) -> Array | None:
        """`k_scale` as float32 `[B, capacity]`, for an implementation whose scores are as wide."""
        if self.k_scale is None:
            return None
        if isinstance(self.k_scale, Pool):
            stored = self.k_scale.data.at[self.layer, self.page_table].get(mode="clip")
            pages = self.k_scale.layout.decode_pages(stored)
        else:  # A TPU copies an array of short rows to gather from it, so it gets only one layer.
            pages = self.k_scale[self.layer].at[self.page_table].get(mode="clip")
        return pages.astype(jnp.float32).reshape(len(self.page_table), self.capacity)

    def part(self, chunk: Chunk) -> Self:
        return self.for_queries(chunk.queries_of).replace(page_table=chunk.sequences_of(self.page_table))

    def for_queries(self, change: Callable[[Array], Array]) -> Self:
        """Changes each array that has an entry for each query."""
        names = ("q", "weights", "start", "end", "candidates")
        return self.replace(**jax.tree.map(change, {name: getattr(self, name) for name in names}))

    def within(self, start: Array, end: Array) -> Self:
        """The same queries, with other ranges."""
        sees = end > start
        return self.replace(start=jnp.where(sees, start, 0), end=jnp.where(sees, end, 0))

    def head_by_head(self) -> Self:
        """Each head of an indexer of blocks as a query of its own: `[B, T * H, 1, D]`."""
        heads, dim = self.q.shape[2:]
        start, end = (jnp.repeat(x, heads, 1) for x in (self.start, self.end))
        return self.replace(q=self.q.reshape(len(self.q), -1, 1, dim), start=start, end=end)

    def in_chunks(self, select: Callable[[Self], Result], sequences: int, queries: int) -> Result:
        return map_chunks(lambda chunk: select(self.part(chunk)), self.start.shape, (sequences, queries))


class UnpagedIndexerArgs(Record):
    """Keys become pages only on each device, so that both passes gather the same array and share the copy."""

    q: Array = axes(_query_labels)
    weights: Array | None = axes("BT*")
    start: Array = axes("BT", name="key_range")
    end: Array = axes("BT", name="key_range's end")
    k: Array = axes("Bs")
    k_scale: Array | None = axes("B*")
    candidates: Array | None = axes("BT")
    selection: Selection = static()
    block_size: int = static()

    @property
    def result_axes(self) -> ResultAxes:
        return _result_labels(self)

    def as_pages(self) -> IndexerArgs:
        pool = Pool(self.k[None, :, None], PageLayout.plain(self.k.dtype, *self.k.shape[1:]), own_pages=True)
        own_page = jnp.arange(len(self.k), dtype=jnp.int32)[:, None]
        queries = self.q, self.weights, self.start, self.end
        scales = None if self.k_scale is None else self.k_scale[None]
        keys = pool, own_page, jnp.int32(0), scales
        return IndexerArgs(*queries, *keys, self.selection, self.candidates, self.block_size)


class IndexerGradSpec(NamedTuple):
    """What a kernel is told of one device's part of a backward call, to say if it supports it."""

    q: jax.ShapeDtypeStruct
    k: jax.ShapeDtypeStruct
    slots: int
    deterministic: bool


class IndexerGradArgs(Record):
    """No array is empty, and the lengths are in range. Indices are as the caller gave them."""

    q: Array = axes("BTH")
    k: Array = axes("Bs")
    """`[B, S, D]`."""
    weights: Array = axes("BTH")
    indices: Array = axes("BT")
    dy: Array = axes("BT")
    """float32 `[B, T, K]`."""
    q_lengths: Array = axes("B")
    k_lengths: Array = axes("B")
    query: Array = axes("T")
    """The queries' numbers, which tell a device where its own begin."""
    deterministic: bool = static()

    @property
    def result_axes(self) -> ResultAxes:
        return "=q", "=k", "=weights"

    def on_one_device(self) -> Self:
        return self.replace(q_lengths=jnp.clip(self.q_lengths - self.query[0], 0, len(self.query)))

    @property
    def key_limits(self) -> Array:
        """`[B, T]`: a slot is filled if its index is in `[0, limit)`."""
        query = jnp.arange(self.q.shape[1], dtype=jnp.int32)[None]
        return jnp.where(query < self.q_lengths[:, None], self.k_lengths[:, None], 0)


def query_gradients(u: Array, q: Array, weights: Array) -> tuple[Array, Array]:
    """`dq` and `dweights` from float32 `u = Σ_j dy * (z > 0) * k`, which is shaped like `q`."""
    # A query with no filled slot may be padding that holds NaN.
    dq = jnp.where(u == 0, 0, weights.astype(jnp.float32)[..., None] * u)
    return dq.astype(q.dtype), jnp.where(u == 0, 0, q.astype(jnp.float32) * u).sum(-1).astype(weights.dtype)


def seen_keys(start: Array, end: Array, keys: int) -> Array:
    """`[B, keys]`: whether any of the `[B, T]` ranges holds each key."""
    sequence = jnp.arange(len(start), dtype=jnp.int32)[:, None]
    changes = jnp.zeros((len(start), keys + 1), jnp.int32).at[sequence, start].add(1)
    return jnp.cumsum(changes.at[sequence, end].add(-1), 1)[:, :keys] > 0


def tile_range(start: Array, end: Array, keys: int) -> tuple[Array, Array]:
    """The tiles `[first, stop)` of `keys` keys that hold all that the queries along the last axis see."""
    stop = (end.max(-1) + (keys - 1)) // keys
    first = jnp.where(end > start, start, jnp.iinfo(jnp.int32).max).min(-1) // keys
    return jnp.minimum(first, stop), stop
