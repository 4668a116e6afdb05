"""A cache's storage: groups, which share a page table, and within them stores, which share a shape."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._caches import admission
from jaxops._caches.clearing import Clearing, RowRanges
from jaxops._caches.node import Node, static
from jaxops._caches.page_table import PageTable
from jaxops._caches.step import Step
from jaxops._caches.step_rows import Runs
from jaxops._core.pool import Pool
from jaxops._core.sizes import IntOrArray
from jaxops._ops.cache.contiguous import kv_cache_update
from jaxops._ops.cache.paged import paged_cache_store


class Store(Node):
    """The pools in which some layers keep rows of one shape."""

    keys: Pool
    values: Pool | None
    """None if the store is latent: its values are the keys' first `value_dim` channels."""
    scales: Pool | None
    """One float32 a token, by which the keys are multiplied."""
    value_dim: int = static()
    shape: tuple[int, ...] = static()
    """That of a token's key, `[heads, D]`, or of a sequence's state. It counts the heads of all devices."""
    layers: tuple[int, ...] = static()
    """The model's numbers of the layers, in their order in the pools."""
    name: str | None = static()
    """The one that it was given in `with_pool` or `with_state`, or None for attention's keys and values."""

    @property
    def pools(self) -> list[Pool]:
        return [pool for pool in (self.keys, self.values, self.scales) if pool is not None]


class Reservation(NamedTuple):
    table: PageTable | None
    admitted: Array
    blank_until: Array
    clearing: Clearing
    """What is left to do to the pools, so that the reserved rows are zero and are no other sequence's."""


class Group(Node):
    """Stores that gain and lose their room together."""

    stores: tuple[Store, ...]
    table: PageTable | None
    """None if the pools are contiguous, so that page `b` is always all of sequence `b`."""
    kind: Literal["layers", "pools", "states"] = static(default="layers")
    """`"pools"` are compressed, or have a window of their own. The other pools lie with the `"layers"`."""
    compression: int = static(default=1)
    """How many tokens one row stands for."""

    @property
    def window(self) -> int | None:
        """The group keeps the tokens of this window, which is the widest among its layers."""
        return None if self.table is None else self.table.window

    @property
    def pool_window(self) -> int | None:
        """The `window` of `with_pool`: the tokens that it keeps from before a step."""
        return self.window - 1 if self.window and self.kind == "pools" else None

    @property
    def has_token_rows(self) -> bool:
        """Whether each token has a row of its own."""
        return self.kind != "states" and self.compression == 1

    def rows_for(self, tokens: IntOrArray) -> IntOrArray:
        """How many rows stand for the first so many tokens of a sequence."""
        if self.kind != "states":
            return tokens // self.compression
        return min(tokens, 1) if isinstance(tokens, int) else jnp.minimum(tokens, 1)

    def reserve(self, step: Step, counts: Array, fits: Array, clear_all: Array) -> Reservation:
        """Makes room for `counts` more tokens in those sequences that `fit`.

        With `clear_all`, a step that has to clear some rows also clears those that later steps would.
        """
        if self.table is None:
            ranges = RowRanges.before_step(step, jnp.where(fits, counts, 0), clear_all)
            return Reservation(None, fits, ranges.end, ranges)
        is_dirty = step.blank_until < step.max_len
        table, admitted, copies = admission.reserve(
            self.table, step.lengths, counts, fits, is_dirty, clear_all
        )
        blank_until = jnp.where(admitted & (counts > 0), step.max_len, step.blank_until)
        return Reservation(table, admitted, blank_until, copies._replace(kept=self.rows_for(copies.kept)))

    def copy(self, sources: Array) -> Self:
        """Gives sequence `b` the tokens of `sources[b]`. With a table they share their pages."""
        if self.table is not None:
            return self.replace(table=self.table.copy_rows(sources))

        def take(data: Array) -> Array:
            sharding = jax.typeof(data).sharding
            return data.at[:, sources].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)

        return self.replace(stores=jax.tree.map(take, self.stores))

    @property
    def page_table(self) -> Array:
        if self.table is None:
            return jnp.arange(self.stores[0].keys.pages, dtype=jnp.int32)[:, None]
        return self.table.pages

    def as_pages(self, pool: Pool) -> Pool:
        """One of the group's pools, as the paged operators take it beside `page_table`."""
        if self.table is None:
            return Pool(
                pool.data, dataclasses.replace(pool.layout, page_size=pool.layout.rows), own_pages=True
            )
        return pool

    def put(self, pool: Pool, rows: Array, start: Array, runs: Runs, **options: Any) -> Pool:
        """One of the group's pools, with each sequence's `rows` stored from `start`, unless that is -1."""
        counts, offsets = runs
        if self.table is None and offsets is None and rows.shape[1] <= 1:  # One row needs no count.
            return kv_cache_update(pool, rows, start, **options)
        pages = (self.as_pages(pool), self.page_table)
        stored = paged_cache_store(*pages, rows, start, counts=counts, q_offsets=offsets, **options)
        return pool.with_data(stored.data)
