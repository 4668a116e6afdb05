"""Regroups packed rows, `[tokens, ...]`, into the padded batch that the implementations take, and back."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxops._core.ragged import find_runs, starts_of
from jaxops._core.sizes import ceil_div


def most_chunks(tokens: int, sequences: int, size: int) -> int:
    """How many chunks of `size` rows are enough, however the sequences share the tokens."""
    return min((tokens + sequences * (size - 1)) // size, tokens)


class PackedChunks(NamedTuple):
    """Each sequence's rows, cut into chunks of one size. Each chunk is then a sequence of its own."""

    starts: Array
    """`[B]`, each sequence's first packed row."""
    counts: Array
    first_chunk: Array
    """`[B]`, each sequence's first chunk."""
    sequence: Array
    """`[chunks]`, the sequence that each is a part of."""
    q_lengths: Array
    """`[chunks]`, the live rows of each. It is 0 for a chunk that no sequence needs."""
    later: Array
    """`[chunks]`, the rows of its sequence that come after each."""
    source: Array
    """`[chunks, size]`, the packed row in each place."""

    @classmethod
    def cut(cls, starts: Array, counts: Array, size: int, chunks: int) -> Self:
        """Sequence `b` owns `counts[b]` rows from `starts[b]`, and `chunks` must be enough for them all."""
        chunk_counts = ceil_div(counts, size)
        first_chunk = starts_of(chunk_counts)
        sequence, index, live = find_runs(first_chunk, chunk_counts, chunks)
        remaining = jnp.where(live, counts[sequence] - index * size, 0)
        q_lengths = jnp.minimum(remaining, size)
        later = remaining - q_lengths
        source = (starts[sequence] + index * size)[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        return cls(starts, counts, first_chunk, sequence, q_lengths, later, source)

    def padded(self, packed: Array) -> Array:
        """`[tokens, ...]` as `[chunks, size, ...]`. The padding holds other rows."""
        return packed.at[self.source].get(mode="clip")

    def padded_with_zeros(self, packed: Array) -> Array:
        """`[tokens]` as `[chunks, size]`."""
        is_live = jnp.arange(self.source.shape[1], dtype=jnp.int32)[None] < self.q_lengths[:, None]
        return jnp.where(is_live, self.padded(packed), 0)

    def places(self, tokens: int) -> tuple[tuple[Array, Array], Array]:
        """Each packed row's index into `[chunks, size]`, and whether a sequence owns that row."""
        size = self.source.shape[1]
        sequence, index, live = find_runs(self.starts, self.counts, tokens)
        return (self.first_chunk[sequence] + index // size, index % size), live
