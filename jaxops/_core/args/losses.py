"""The arguments of the indexer's two losses. No array is empty."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
from jax import Array

from jaxops._core.args.record import Record, ResultAxes, axes, nested, static
from jaxops._core.args.sparse import SparseAttentionArgs


class AttentionMassArgs(Record):
    """The step of `indexer_kl_loss` that has kernels: the attention's weight on each entry of a list.

    It is summed over the entry's keys and the list's heads, and is shaped like the indices. In an empty entry
    it is undefined.
    """

    lse: Array | None = axes("BTH")
    """Each head's denominator, if it is not the log-sum-exp of these slots and its sink."""
    attention: SparseAttentionArgs = nested()
    """It has no values."""

    @property
    def result_axes(self) -> ResultAxes:
        return "BTH" if self.attention.indices.ndim == 4 else "BT"


class WarmupSpec(NamedTuple):
    """What a kernel is told of an `indexer_warmup_loss` call, to say if it supports it."""

    index_q: jax.ShapeDtypeStruct
    index_k: jax.ShapeDtypeStruct
    q: jax.ShapeDtypeStruct
    k: jax.ShapeDtypeStruct
    soft_cap: float | None

    @property
    def arrays(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return self.index_q, self.index_k, self.q, self.k


class HeadShards(NamedTuple):
    """The mesh axes over which an implementation must add up the attention's heads, and the indexer's."""

    attention: tuple[Hashable, ...] = ()
    indexer: tuple[Hashable, ...] = ()


class WarmupArgs(Record):
    """The target and the scores need every head for each key, so devices that divide them work together."""

    index_q: Array = axes("BTI")
    index_k: Array = axes("Bs")
    """`[B, blocks, D]`: a row for each block of `k`. That of an unfinished last block may be missing."""
    weights: Array = axes("BTI")
    q: Array = axes("BTA")
    k: Array = axes("BsA")
    """`[B, S, G, D]`."""
    start: Array = axes("BT", name="key_range")
    """A query sees the keys `[start, end)`; `[0, 0)` if it sees none."""
    end: Array = axes("BT", name="key_range's end")
    scale: Array = axes("")
    sinks: Array = axes("A")
    lse: Array | None = axes("BTA")
    soft_cap: float | None = static()
    block_size: int = static()
    head_shards: HeadShards = static()
    """Empty for the reference, which gets every head."""

    @property
    def result_axes(self) -> ResultAxes:
        """The results are the loss and the log-sum-exp that it used."""
        return "BT", "BTA"

    def among(self, head_shards: HeadShards) -> Self:
        return self.replace(head_shards=head_shards)


class WarmupGradArgs(Record):
    dloss: Array = axes("BT")
    forward: WarmupArgs = nested()
    """It has the log-sum-exp that the forward pass used."""

    @property
    def result_axes(self) -> ResultAxes:
        return "=index_q", "=index_k", "=weights"

    def among(self, head_shards: HeadShards) -> Self:
        return self.replace(forward=self.forward.among(head_shards))
