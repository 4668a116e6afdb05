"""The fields that both caches have, and the steps in which the two differ."""

import abc
import dataclasses
from typing import Any, Self

from jax import Array

from jaxops._core.pool import Pool


@dataclasses.dataclass(frozen=True, repr=False)
class CacheState(abc.ABC):
    """`bookkeeping` works on this, and `BaseCache` builds the public methods on both."""

    keys: Pool
    values: Pool
    k_scale: Array | None
    """`[layers, G]`; real keys are `stored * k_scale`."""
    v_scale: Array | None
    lengths: Array
    """`[B]`, the tokens of each sequence, this step's included."""
    _requested: Array
    """`[B]`, the rows that each sequence brings to this step. They fix the offsets of a packed batch."""
    _granted: Array
    """`[B]`, the same, but 0 for a sequence that was refused, or whose step has ended."""
    _blank_until: Array
    """`[B]`: the rows that a sequence has from its length up to this position are known to be zero."""
    max_len: int = dataclasses.field(metadata={"static": True})

    @abc.abstractmethod
    def _reserve(self, counts: Array, fits: Array, clear_all: Array) -> tuple[Self, Array, Any]:
        """Makes room for the tokens of each sequence that `fits`. Says which got it, and what work is left.

        With `clear_all`, a step that has to clear some rows also clears those that later steps would.
        """

    @abc.abstractmethod
    def _prepare_rows(self, work: Any) -> Self:
        """Does what `_reserve` left: makes the reserved rows zero, and no other sequence's."""

    @abc.abstractmethod
    def _release(self, cleared: Array) -> Self:
        """Gives back the room past `lengths`. `cleared` marks the sequences that were freed."""

    @abc.abstractmethod
    def _take(self, sources: Array) -> Self:
        """Makes the storage of sequence `b` that of `sources[b]`. `lengths` is reordered already."""

    @abc.abstractmethod
    def _as_pages(self, pool: Pool) -> tuple[Pool, Array]:
        """`pool` as the paged operators take it, and its page table."""

    @property
    def sequences(self) -> int:
        return self.lengths.shape[-1]
