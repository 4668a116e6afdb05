"""The normalised forms of the indexer's calls, which every implementation takes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.chunks import Chunk, map_chunks
from jaxops._core.pool import Pool


class Selection(NamedTuple):
    k: int
    sorted: bool


class Scoring(NamedTuple):
    """No array is empty. Keys that are not paged are one page per sequence."""

    q: Array
    """`[B, T, H, D]`."""
    weights: Array
    start: Array
    """`[B, T]`. A query sees the keys `[start, end)`, within the table; `[0, 0)` if it sees none."""
    end: Array
    k: Pool
    page_table: Array
    """Page ids are as the caller gave them."""
    layer: Array
    k_scale: Array | None
    """float32 `[B, capacity]`."""

    @property
    def capacity(self) -> int:
        return self.page_table.shape[1] * self.k.layout.page_size

    def part(self, chunk: Chunk) -> "Scoring":
        q, weights, start, end = map(chunk.queries_of, (self.q, self.weights, self.start, self.end))
        k_scale = None if self.k_scale is None else chunk.sequences_of(self.k_scale)
        return Scoring(
            q, weights, start, end, self.k, chunk.sequences_of(self.page_table), self.layer, k_scale
        )

    def in_chunks(
        self, select: Callable[["Scoring"], tuple[Array, Array]], sequences: int, queries: int
    ) -> tuple[Array, Array]:
        return map_chunks(lambda chunk: select(self.part(chunk)), self.start.shape, (sequences, queries))


class Gradient(NamedTuple):
    """No array is empty, and the lengths are in range. Indices are as the caller gave them."""

    q: Array
    k: Array
    """`[B, S, D]`."""
    weights: Array
    indices: Array
    dy: Array
    """float32 `[B, T, K]`."""
    q_lengths: Array
    k_lengths: Array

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


def tile_range(start: Array, end: Array, keys: int) -> tuple[Array, Array]:
    """The tiles `[first, stop)` of `keys` keys that hold all that the queries along the last axis see."""
    stop = (end.max(-1) + (keys - 1)) // keys
    first = jnp.where(end > start, start, jnp.iinfo(jnp.int32).max).min(-1) // keys
    return jnp.minimum(first, stop), stop
