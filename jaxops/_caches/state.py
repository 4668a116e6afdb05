"""The fields that both caches have, and the steps in which the two differ."""

import abc
import dataclasses
from typing import Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._caches.requirements import Requirements
from jaxops._core.pool import Pool

Windows = tuple[int | None, ...]


class Part(NamedTuple):
    """One pool of a cache."""

    pool: Pool
    slides: bool = False
    """Whether its table is the one that gives back the pages behind a window."""


@dataclasses.dataclass(frozen=True, repr=False)
class CacheState(abc.ABC):
    """`bookkeeping` works on this, and `BaseCache` builds the public methods on both."""

    keys: Pool
    values: Pool | int
    """In a latent cache, how many of the keys' first channels they are."""
    k_scale: Array | None
    """`[layers, G]`; real keys are `stored * k_scale`."""
    v_scale: Array | None
    lengths: Array
    """`[B]`, the tokens of each sequence, this step's included."""
    failed: Array
    """`[B]`: whether a call under `jit` had a bad value for a sequence. It is then empty until replaced."""
    _first: Array
    """`[B]`, the position of each sequence's first row in this step."""
    _requested: Array
    """`[B]`, the rows that each sequence brings to this step. They fix the offsets of a packed batch."""
    _granted: Array
    """`[B]`, the same, but 0 for a sequence that was refused, or whose step has ended.

    A `write` changes none of these three, even if it fails a sequence. So all layers give the operators the
    same arrays, and XLA prepares those once.
    """
    _blank_until: Array
    """`[B]`: the rows that a sequence has from its length up to this position are known to be zero.

    It means nothing for a failed sequence, which gets no rows.
    """
    max_len: int = dataclasses.field(metadata={"static": True})
    windows: Windows | None = dataclasses.field(metadata={"static": True})
    """Each layer's window, with None for a full layer; or None, if no layer has one."""

    @abc.abstractmethod
    def _reserve(
        self, requirements: Requirements, counts: Array, fits: Array, clear_all: Array
    ) -> tuple[Self, Array, Any]:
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
    def _renew(self, sequence: Array, window_start: Array, length: Array, fits: Array) -> tuple[Self, Array]:
        """Swaps a sequence's room for unshared room for `length` tokens, if it `fits` and there is enough.

        Says whether it did. Window layers get room from `window_start`. The caller sets the length, and
        fills the room.
        """

    @abc.abstractmethod
    def _as_pages(self, part: Part) -> tuple[Pool, Array]:
        """The pool as the paged operators take it, and its page table."""

    @abc.abstractmethod
    def _put(self, part: Part, rows: ArrayLike, step: Array, **options: Any) -> Pool:
        """The pool after `paged_cache_store`."""

    def _parts(self) -> dict[str, Part]:
        """Every pool, by the name that it has in a snapshot."""
        pools = {"keys": self.keys, "values": self.values}
        return {name: Part(pool) for name, pool in pools.items() if isinstance(pool, Pool)}

    def _with_pools(self, pools: dict[str, Pool]) -> Self:
        """Replaces some of the pools of `_parts`."""
        return dataclasses.replace(
            self, keys=pools.get("keys", self.keys), values=pools.get("values", self.values)
        )

    @property
    def sequences(self) -> int:
        return self.lengths.shape[-1]

    @property
    def layers(self) -> int:
        return len(self.windows) if self.windows else self.keys.data.shape[-5]

    @property
    def rewindable(self) -> Array:
        """`[B]`: how many tokens each sequence can go back. Only windows make it less than the length."""
        return self.lengths

    @property
    def _pending(self) -> Array:
        """`[B]`: how many of each sequence's tokens are this step's."""
        return jnp.where(self.failed, 0, self._granted)

    @property
    def _widest_window(self) -> int:
        """The window layers share one table, which keeps the pages of this window. It is 0 with none."""
        return max((window or 0 for window in self.windows or ()), default=0)


Cache = TypeVar("Cache", bound=CacheState)
