"""What a cache knows of its sequences: their lengths, their rows in the current step, and their failures.

Under `jit` a bad value cannot raise. So wherever the eager call raises, the sequences that it would have
changed *fail*. A failed sequence is empty and takes no tokens, and its rows of a result are marked, until it
is freed or replaced. The other sequences go on.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxops._caches.node import Node, static
from jaxops._parallel.sharding import mesh_of


class Step(Node):
    """Each array is `[B]`."""

    lengths: Array
    failed: Array
    first: Array
    """The position of each sequence's first row in this step."""
    requested: Array
    """The rows that each sequence brings to this step. They fix the offsets of a packed batch."""
    admitted: Array
    granted: Array
    """`requested`, but 0 for a sequence that was refused, or whose step has ended.

    A `write` changes none of these four, even if it fails a sequence. So all layers give the operators the
    same arrays, and XLA prepares those once.
    """
    blank_until: Array
    """The rows that a sequence has from its length up to this position are known to be zero."""
    dropped: Array | None
    """Whether a sequence was refused since it was last emptied. Only a `KVCache` keeps this."""
    max_len: int = static()

    @classmethod
    def empty(cls, sequences: int, max_len: int, keeps_dropped: bool) -> Self:
        # Donation fails if two leaves are one array.
        lengths, first, requested, granted = (jnp.zeros(sequences, jnp.int32) for _ in range(4))
        blank_until = jnp.full(sequences, max_len, jnp.int32)
        dropped = jnp.zeros(sequences, bool) if keeps_dropped else None
        failed, admitted = (jnp.zeros(sequences, bool) for _ in range(2))
        return cls(lengths, failed, first, requested, admitted, granted, blank_until, dropped, max_len)

    @property
    def sequences(self) -> int:
        return self.lengths.shape[-1]

    @property
    def pending(self) -> Array:
        """How many of each sequence's tokens are this step's."""
        return jnp.where(self.failed, 0, self.granted)

    def in_entries(self, compression: int) -> Self:
        """The step of a compressed pool, whose rows are the entries that these tokens complete."""
        if compression == 1:
            return self

        def completed_by(counts: Array) -> Array:
            return (self.first + counts) // compression - self.first // compression

        return self.replace(
            lengths=self.lengths // compression,
            first=self.first // compression,
            requested=completed_by(jnp.where(self.admitted, self.requested, 0)),
            granted=completed_by(self.granted),
        )

    def begin(self, counts: Array, admitted: Array, blank_until: Array) -> Self:
        granted = jnp.where(admitted, counts, 0)
        return self.replace(
            lengths=self.lengths + granted,
            first=self.lengths,
            requested=counts,
            admitted=admitted,
            granted=granted,
            blank_until=blank_until,
            dropped=None if self.dropped is None else self.dropped | ~admitted,
        )

    def end(self, selected: Array) -> Self:
        """With no tokens pending, a later `write` cannot reach a page that is now shared or given back.

        The other sequences' steps go on, and their rows keep their places in a packed batch.
        """
        return self.replace(granted=jnp.where(selected, 0, self.granted))

    def shorten(self, selected: Array, lengths: Array | int) -> Self:
        """Gives the `selected` new `lengths`, and ends their step. The rows past those may hold anything."""
        return self.end(selected).replace(
            lengths=jnp.where(selected, lengths, self.lengths),
            blank_until=jnp.where(selected, lengths, self.blank_until),
        )

    def start_over(self, selected: Array, lengths: Array | int) -> Self:
        """Makes the `selected` new sequences of these `lengths`, which have no step and have not failed."""
        dropped = None if self.dropped is None else self.dropped & ~selected
        return self.shorten(selected, lengths).replace(failed=self.failed & ~selected, dropped=dropped)

    def copy(self, sources: Array) -> Self:
        """Makes sequence `b` what `sources[b]` was, and ends the step of both if they differ."""
        replaced = sources != jnp.arange(self.sequences, dtype=jnp.int32)
        copied = jnp.zeros_like(replaced).at[sources].max(replaced)
        return self.end(replaced | copied).replace(
            lengths=self.lengths[sources],
            failed=self.failed[sources],
            blank_until=self.blank_until[sources],
            dropped=None if self.dropped is None else self.dropped[sources],
        )

    def fail(self, selected: Array) -> Self:
        """Marks and empties the `selected`. Their pages go back when the tables are next trimmed."""
        with mesh_of((self.lengths, selected)):
            return self.replace(lengths=jnp.where(selected, 0, self.lengths), failed=self.failed | selected)
