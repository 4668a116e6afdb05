"""Zeroes the rows that a step reserves, so that one which is never written shows nobody's old tokens.

The operators take a pool, a table and lengths, and cannot know which rows were written. So the guarantee is
kept in the storage: when `extend` returns, every row that it reserved is zero, in every layer and pool.

Rows are cleared a page or a block at a time, ahead of the tokens, and only if they were in use before. Most
decode steps therefore clear nothing, and pay for a loop that makes no trip.
"""

import functools
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._caches.loops import indices_of, repeat
from jaxops._caches.step import Step
from jaxops._core.pool import PageLayout, Pool, is_pool
from jaxops._core.sizes import ceil_div
from jaxops._parallel.per_shard import per_shard
from jaxops._parallel.sharding import is_concrete, mesh_of

Pools = TypeVar("Pools")

# How many rows of a contiguous buffer are cleared at once. It divides the buffer.
_BLOCK_ROWS = 64


class PageCopies(NamedTuple):
    """The pages to prepare. First `stack[wiped_start:wiped_end]` become zeros.

    Then, in order, the `target` of each `selected` sequence gets the first `kept` tokens of its `source`, and
    zeros after them.
    """

    stack: Array
    wiped_start: Array
    wiped_end: Array
    selected: Array
    source: Array
    target: Array
    kept: Array

    def is_empty(self) -> bool:
        """For concrete arrays. It is worked out on the host, which takes no launch."""
        start, end, selected = jax.device_get((self.wiped_start, self.wiped_end, self.selected))
        return bool(start == end and not selected.any())

    def in_place(self, pools: Pools) -> Pools:
        sequences = indices_of(self.selected)
        num_wiped = self.wiped_end - self.wiped_start
        num_pages = num_wiped + self.selected.sum(dtype=jnp.int32)

        def prepare(trip: Array, pools: Pools) -> Pools:
            is_wipe = trip < num_wiped
            is_spare = trip >= num_pages  # Such a trip copies the whole of page 0 onto itself.
            wiped = self.stack[self.wiped_start + trip]
            b = sequences[jnp.maximum(trip - num_wiped, 0)]
            source = jnp.where(is_spare, 0, jnp.where(is_wipe, wiped, self.source[b]))
            target = jnp.where(is_spare, 0, jnp.where(is_wipe, wiped, self.target[b]))
            kept = jnp.where(is_wipe, 0, self.kept[b])

            def copy(pool: Pool) -> Pool:
                page = lax.dynamic_slice_in_dim(pool.data, source, 1, axis=1)
                page = _keep_first(jnp.where(is_spare, pool.layout.page_size, kept), page, pool.layout)
                return pool.with_data(lax.dynamic_update_slice_in_dim(pool.data, page, target, axis=1))

            return jax.tree.map(copy, pools, is_leaf=is_pool)

        return repeat(num_pages, prepare, pools, inputs=self)

    def by_mask(self, pool: Pool) -> Pool:
        page = jnp.arange(pool.pages, dtype=jnp.int32)
        wiped = jnp.where((page >= self.wiped_start) & (page < self.wiped_end), self.stack, pool.pages)
        target = jnp.where(self.selected, self.target, pool.pages)
        source = page.at[target].set(self.source, mode="drop")
        kept = jnp.full(pool.pages, pool.layout.page_size, jnp.int32).at[wiped].set(0, mode="drop")
        kept = kept.at[target].set(self.kept, mode="drop")
        return pool.with_data(_keep_first(kept.reshape(1, -1, 1, 1, 1), pool.data[:, source], pool.layout))


class RowRanges(NamedTuple):
    """The rows `[start, end)` to clear in each sequence's buffer. An `end` past its `start` ends a block."""

    start: Array
    end: Array

    @classmethod
    def before_step(cls, step: Step, counts: Array, clear_all: Array) -> Self:
        needed = step.lengths + counts
        start = jnp.maximum(step.blank_until, step.lengths)
        block_end = ceil_div(jnp.where(clear_all, step.max_len, needed), _BLOCK_ROWS) * _BLOCK_ROWS
        return cls(start, jnp.where(needed > start, block_end, start))

    def is_empty(self) -> bool:
        return np.array_equal(self.start, self.end)

    def in_place(self, pools: Pools) -> Pools:
        """The buffers may be divided by sequence, so each device loops over the blocks of its own."""

        def clear_pool(pool: Pool) -> Pool:
            loop = functools.partial(_clear_blocks, pool.shape[0])
            labels = {"cache": "lBHs", "start": "B", "end": "B", "layer": ""}
            return per_shard("extend", loop, labels, "=cache", is_reference=False)(pool, *self, jnp.int32(0))

        return jax.tree.map(clear_pool, pools, is_leaf=is_pool)

    def by_mask(self, pool: Pool) -> Pool:
        row = _token_index(pool.layout, pool.data.shape)
        start, end = (x.reshape(1, -1, 1, 1, 1) for x in self)
        return pool.with_data(
            jnp.where((row >= start) & (row < end), jnp.zeros((), pool.data.dtype), pool.data)
        )


Clearing = PageCopies | RowRanges


def clear(pools: Pools, work: Clearing) -> Pools:
    """Carries out `work` in every layer of a pytree of pools."""
    if all(map(is_concrete, work)) and work.is_empty():
        return pools  # An eager call would copy every pool.
    return _clear(pools, work)


@jax.jit
def _clear(pools: Pools, work: Clearing) -> Pools:
    def by_mask(pools: Pools, work: Clearing) -> Pools:
        return jax.tree.map(work.by_mask, pools, is_leaf=is_pool)

    # A loop whose trip count is traced has no reverse derivative, so it takes that of `by_mask`.
    in_place = jax.custom_jvp(lambda pools, work: work.in_place(pools))
    in_place.defjvp(lambda primals, tangents: (in_place(*primals), jax.jvp(by_mask, primals, tangents)[1]))
    with mesh_of((pools, work)):
        return in_place(pools, work)


def _token_index(layout: PageLayout, shape: tuple[int, ...]) -> Array:
    """Which token of its page each element of stored `[..., rows, lanes]` belongs to."""
    row = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)
    lane = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    return row if layout.fold == 1 else row * layout.fold + lane // layout.head_dim


def _keep_first(tokens: Array, block: Array, layout: PageLayout) -> Array:
    return jnp.where(_token_index(layout, block.shape) < tokens, block, jnp.zeros((), block.dtype))


def _clear_blocks(num_layers: int, pool: Pool, start: Array, end: Array, first_layer: Array) -> Pool:
    """Under `vmap`, this cache is `num_layers` layers of a taller stack, from `first_layer`."""
    block_shape = (num_layers, 1, pool.heads, _BLOCK_ROWS, pool.layout.lanes)

    def clear_one(state: tuple[Array, Array]) -> tuple[Array, Array]:
        data, start = state
        sequence = jnp.argmax(start < end)
        kept = start[sequence] % _BLOCK_ROWS
        first_row = start[sequence] - kept
        corner = (first_layer, sequence, jnp.int32(0), first_row, jnp.int32(0))
        block = _keep_first(kept, lax.dynamic_slice(data, corner, block_shape), pool.layout)
        return lax.dynamic_update_slice(data, block, corner), start.at[sequence].set(first_row + _BLOCK_ROWS)

    data, _ = lax.while_loop(lambda state: (state[1] < end).any(), clear_one, (pool.data, start))
    return pool.with_data(data)
