"""What sparse attention's indices stand for: blocks of keys, cut to each query's range.

A list has `K` entries, and each entry `block_size` slots. A slot holds one key, or is empty.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.pool import Pool
from jaxops._core.sizes import ceil_div


class KeyLists(NamedTuple):
    indices: Array
    """`[B, T, K]`, or `[B, T, G, K]` with a list for each key head."""
    block_size: int
    key_range: Array | None
    """`[B, T, 2]`: each query's start and end, within `[0, num_keys]`."""
    num_keys: int

    def spans(self) -> tuple[Array, Array, Array]:
        """Each entry's first key, and the start and the end of those that count. An empty one has 0, 0, 0."""
        exists = (self.indices >= 0) & (self.indices <= (self.num_keys - 1) // self.block_size)
        first = jnp.where(exists, self.indices, 0) * self.block_size
        start = first
        end = first + jnp.minimum(self.num_keys - first, self.block_size)
        if self.key_range is not None:
            bounds = lax.expand_dims(self.key_range, range(2, self.indices.ndim))
            start = jnp.maximum(start, bounds[..., 0])
            end = jnp.minimum(end, bounds[..., 1])
        filled = exists & (start < end)
        return jnp.where(filled, first, 0), jnp.where(filled, start, 0), jnp.where(filled, end, 0)

    def keys(self) -> Array:
        """Each slot's key, `[..., K * block_size]`. That of an empty slot is outside `[0, num_keys)`."""
        if self.block_size == 1 and self.key_range is None:
            return self.indices
        first, start, end = (x[..., None] for x in self.spans())
        keys = first + lax.expand_dims(jnp.arange(self.block_size, dtype=jnp.int32), range(first.ndim - 1))
        return lax.collapse(jnp.where((keys >= start) & (keys < end), keys, -1), self.indices.ndim - 1)

    def entry_sums(self, by_slot: Array) -> Array:
        """Adds up the values of each entry's filled slots. The sum of an empty entry is undefined."""
        if self.block_size == 1:
            return by_slot
        return jnp.where(self.keys() >= 0, by_slot, 0).reshape(*self.indices.shape, -1).sum(-1)

    def cut(self, size: int) -> "KeyLists":
        """The same slots in smaller blocks, whose `size` divides `block_size`."""
        count = self.block_size // size
        if count == 1:
            return self
        smaller = KeyLists(self.indices, count, None, ceil_div(self.num_keys, size)).keys()
        return self._replace(indices=smaller, block_size=size)

    def middles(self) -> tuple[Array, Array]:
        """The middle key of each entry, and whether it has any."""
        _, start, end = self.spans()
        return start + (end - start) // 2, end > start


def locate(positions: Array, page_table: Array, pool: Pool) -> tuple[Array, Array]:
    """The page of each of `[B, ...]` positions, or -1 if it has none, and its token in that page."""
    entry, offset = jnp.divmod(jnp.maximum(positions, 0), pool.layout.page_size)
    table = lax.expand_dims(page_table, range(1, positions.ndim - 1))
    page = jnp.take_along_axis(table, entry, -1, mode="clip")
    return jnp.where((positions >= 0) & (page >= 0) & (page < pool.pages), page, -1), offset
