"""The two sides of range attention's backward kernels: how a tile of queries, or of keys, is fetched."""

import dataclasses
from collections import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib.tiles import PER_ROW, Ref
from jaxops.pallas_kernels.gpu.range_attention.plan import ROWS, PassPlan


class Statistics(NamedTuple):
    """What the gradient needs to know of a query's head. Past the last query, all are 0."""

    start: Ref
    end: Ref
    lse: Ref
    """In base 2, and 0 for a query with no key."""
    delta: Ref
    """`Cotangents.delta` times the scale, and 0 for a query with no key."""


class Totals(NamedTuple):
    """What a head's factors add up to over all its keys, before they are rounded. Each is `[B, T, H]`."""

    dlogits: Ref
    """`Cotangents.logits_total` times the scale."""
    weights: Ref
    """1, less the sink's share."""


class Tables(NamedTuple):
    queries: abc.Sequence[Ref]
    """`q` and `dout` in 16-bit terms, `[terms, B, T, H, lanes]`."""
    keys: abc.Sequence[Ref]
    """`k`, and `v` unless it is latent, `[terms, B, S, G, lanes]`."""
    statistics: Statistics
    """The ranges are `[B, T]`, and the others `[B, T, H]`."""
    totals: Totals | None
    """Only the kernel that finds the mean key reads them."""
    seen: Ref
    """`[B, S]`: 1 for a key that some query sees."""
    scale: Ref


class Schedule(NamedTuple):
    """Which pairs of tiles a pass visits, and which of those need no mask."""

    steps: Ref
    """The streamed tiles `[first, stop)` of each block of resident rows, `[2, B, blocks]`."""
    common: Ref
    """The keys `[start, end)` that all the queries of a tile, or of a block, see: `[2, B, tiles]`."""


class Stage(NamedTuple):
    """The shared memory of one streamed tile."""

    buffers: list[Ref]
    statistics: Statistics


def tokens_from(first: Array) -> Array:
    return first + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)


@dataclasses.dataclass(frozen=True)
class Sequence:
    """One sequence of the batch, 64 tokens at a time. Rows that take no part are fetched as zeros.

    A masked factor of 0 would not remove their NaN from a product.
    """

    plan: PassPlan
    tables: Tables
    index: Array

    def look_up_queries(self, first: Array, head: Array) -> Statistics:
        _, queries, heads = self.tables.statistics.lse.shape
        tokens = tokens_from(first)
        query = self.index * queries + tokens
        places = (query, query, query * heads + head, query * heads + head)
        return Statistics._make(
            self.plan.operands.threads.gather(ref, place, PER_ROW, tokens < queries)
            for ref, place in zip(self.tables.statistics, places, strict=True)
        )

    def look_up_totals(self, first: Array, head: Array) -> Totals:
        assert self.tables.totals is not None
        _, queries, heads = self.tables.totals.weights.shape
        tokens = tokens_from(first)
        place = (self.index * queries + tokens) * heads + head
        threads = self.plan.operands.threads
        return Totals._make(threads.gather(x, place, PER_ROW, tokens < queries) for x in self.tables.totals)

    def look_up_keys(self, first: Array) -> Array:
        keys = self.tables.seen.shape[1]
        tokens = tokens_from(first)
        threads = self.plan.operands.threads
        return threads.gather(self.tables.seen, self.index * keys + tokens, PER_ROW, tokens < keys)

    def fetch_queries(self, first: Array, head: Array, found: Statistics, buffers: list[Ref]) -> None:
        self._fetch(self.tables.queries, first, head, found.end[...] > 0, buffers)

    def fetch_keys(self, first: Array, group: Array, found: Array, buffers: list[Ref]) -> None:
        self._fetch(self.tables.keys, first, group, found > 0, buffers)

    def _fetch(
        self, tables: abc.Sequence[Ref], first: Array, head: Array, wanted: Array, buffers: list[Ref]
    ) -> None:
        rows = jnp.where(wanted, tokens_from(first), -1)
        for table, buffer in zip(tables, buffers, strict=True):
            for term in range(table.shape[0]):
                source = table.at[term, self.index, :, head]
                self.plan.operands.threads.fetch_rows(source, rows, buffer.at[term], self.plan.swizzle)
