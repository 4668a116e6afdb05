"""The arguments of sparse attention, from arrays and from pages, and of its gradient. No array is empty."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.attention_grad import AttentionGradArgs
from jaxops._core.args.record import Record, ResultAxes, axes, static
from jaxops._core.chunks import Chunk
from jaxops._core.key_lists import KeyLists, locate
from jaxops._core.pool import PageLayout, Pages, Pool
from jaxops._core.sizes import pad_to, round_up


class SparseSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it and to choose its tiles."""

    q_dtype: jnp.dtype
    k_dtype: jnp.dtype
    v_dtype: jnp.dtype | None
    """None if the values are the keys' first channels, or if there are none."""
    groups: int
    ratio: int
    dim: int
    value_dim: int
    slots: int
    """The keys that one list stands for: its entries times `block_size`."""
    rows: int
    """How many vectors of `dim` channels the keys hold in all."""
    block_size: int = 1
    per_group: bool = False
    """Whether each key head has a list of its own."""
    has_range: bool = False
    soft_cap: float | None = None

    @classmethod
    def of(
        cls,
        q: Array,
        k: Pages,
        v: Pages | None,
        value_dim: int,
        slots: int,
        groups: int,
        soft_cap: float | None,
    ) -> Self:
        heads, dim = q.shape[-2:]
        dtypes = (q.dtype, k.dtype, None if v is None else v.dtype)
        sizes = (groups, heads // groups, dim, value_dim, slots, math.prod(k.shape[:-1]))
        return cls(*dtypes, *sizes, soft_cap=soft_cap)

    def with_lists(self, block_size: int, per_group: bool, has_range: bool) -> Self:
        """The same call, if its `slots` are entries of this kind."""
        slots = self.slots * block_size
        return self._replace(slots=slots, block_size=block_size, per_group=per_group, has_range=has_range)

    @property
    def is_plain(self) -> bool:
        """Whether one list of single keys says all that a query sees."""
        return self.block_size == 1 and not self.per_group and not self.has_range


def _labels_of_indices(args: "SparseAttentionArgs | PagedSparseAttentionArgs") -> str:
    return "BTH" if args.indices.ndim == 4 else "BT"


class SparseAttentionArgs(Record):
    q: Array = axes("BTH")
    """`[B, T, H, D]`."""
    k: Array = axes("BsH")
    """`[B, S, G, D]`."""
    v: Array | None = axes("BsH")
    """None if the values are the keys' first channels, or if there are none."""
    indices: Array = axes(_labels_of_indices)
    """`[B, T, K]` or `[B, T, G, K]`, as the caller gave them."""
    scale: Array = axes("")
    sinks: Array = axes("H")
    """`[H]`, -inf where there is none."""
    value_dim: int = static()
    key_range: Array | None = axes("BT", default=None)
    """As in `KeyLists`."""
    block_size: int = static(default=1)
    soft_cap: float | None = static(default=None)

    @property
    def result_axes(self) -> ResultAxes:
        return "BTH", "BTH"

    @property
    def filled(self) -> Array:
        """Which of the `indices` stand for a key that their query sees."""
        _, start, end = self.lists().spans()
        return end > start

    @property
    def spec(self) -> SparseSpec:
        spec = SparseSpec.of(
            self.q, self.k, self.v, self.value_dim, self.indices.shape[-1], self.k.shape[2], self.soft_cap
        )
        return spec.with_lists(self.block_size, self.indices.ndim == 4, self.key_range is not None)

    def lists(self, chunk: Chunk | None = None) -> KeyLists:
        """Those of all queries, or of one chunk."""
        indices, key_range = self.indices, self.key_range
        if chunk is not None:
            indices, key_range = jax.tree.map(chunk.queries_of, (indices, key_range))
        return KeyLists(indices, self.block_size, key_range, self.k.shape[1])

    def with_keys_padded(self, multiple: int) -> Self:
        """The same call on a multiple of so many keys. No query sees those that are added."""
        num_keys = self.k.shape[1]
        if num_keys % multiple == 0:
            return self
        k, v = jax.tree.map(lambda x: pad_to(x, {1: round_up(num_keys, multiple)}), (self.k, self.v))
        whole = jnp.broadcast_to(jnp.array([0, num_keys], jnp.int32), (*self.q.shape[:2], 2))
        return self.replace(k=k, v=v, key_range=whole if self.key_range is None else self.key_range)


SparseAttentionGradArgs = AttentionGradArgs[SparseAttentionArgs]


class PagedSparseSpec(NamedTuple):
    """What a kernel is told of a `paged_sparse_attention` call, to say if it supports it."""

    sparse: SparseSpec
    layouts: list[PageLayout]
    """Those of the keys, and of the values if they have pages of their own."""


class PagedSparseAttentionArgs(Record):
    """The lengths and the layer are in range. Pages may be missing."""

    q: Array = axes("BTH")
    k: Pool = axes(lambda self: self.k.labels, name="k_pages")
    v: Pool | None = axes(lambda self: self.k.labels, name="v_pages")
    """None if the values are the keys' first channels."""
    layer: Array = axes("")
    page_table: Array = axes("B*")
    lengths: Array = axes("B")
    indices: Array = axes(_labels_of_indices)
    logit_scale: Array = axes("H", name="k_scale")
    """`[G]`: the softmax scale times the keys' fp8 scale."""
    v_scale: Array = axes("H")
    sinks: Array = axes("H")
    value_dim: int = static()
    key_range: Array | None = axes("BT", default=None)
    """As in `KeyLists`, and within the lengths. Blocks have one, and single keys none."""
    block_size: int = static(default=1)
    soft_cap: float | None = static(default=None)
    k_scales: Pool | None = axes(lambda self: self.k.labels, name="k_scale, for each token,", default=None)
    """As in `PagedAttentionArgs`, like `v_scales`."""
    v_scales: Pool | None = axes(lambda self: self.k.labels, name="v_scale, for each token,", default=None)

    @property
    def result_axes(self) -> ResultAxes:
        return "BTH", "BTH"

    def on_one_device(self) -> Self:
        return self.replace(page_table=self.k.local_table(self.page_table))

    @property
    def spec(self) -> SparseSpec:
        spec = SparseSpec.of(
            self.q, self.k, self.v, self.value_dim, self.indices.shape[-1], self.k.heads, self.soft_cap
        )
        return spec.with_lists(self.block_size, self.indices.ndim == 4, self.key_range is not None)

    def lists(self) -> KeyLists:
        capacity = self.page_table.shape[1] * self.k.layout.page_size
        return KeyLists(self.indices, self.block_size, self.key_range, capacity)

    def part(self, chunk: Chunk) -> Self:
        q, indices, key_range = jax.tree.map(chunk.queries_of, (self.q, self.indices, self.key_range))
        page_table, lengths = map(chunk.sequences_of, (self.page_table, self.lengths))
        return self.replace(q=q, indices=indices, key_range=key_range, page_table=page_table, lengths=lengths)

    def locate_slots(self) -> tuple[Array, Array]:
        """`locate` for each slot. Both results are `[B, T, slots]`, or `[B, T, G, slots]`."""
        return self.locate(self.lists().keys())

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """The page of each of `[B, ...]` positions, or -1 if it is not stored, and its token in that page."""
        is_stored = positions < lax.expand_dims(self.lengths, range(1, positions.ndim))
        page, offset = locate(positions, self.page_table, self.k)
        return jnp.where(is_stored, page, -1), offset


def filled_tiles(filled: Array, tile: int) -> Array:
    """How many tiles of `tile` slots reach the last filled one, along the last axis."""
    ends = jnp.arange(filled.shape[-1], dtype=jnp.int32) // tile + 1
    return jnp.where(filled, jnp.broadcast_to(ends, filled.shape), 0).max(-1)
