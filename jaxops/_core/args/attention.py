"""The arguments of `paged_attention`."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import GATHERED, Record, ResultAxes, axes, static
from jaxops._core.pool import PageLayout, Pool


class LengthRule(NamedTuple):
    """Masks that follow from the lengths alone: the queries are their sequence's last tokens."""

    causal: bool
    window: int | None


class PagedAttentionSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it."""

    q_dtype: jnp.dtype
    k: PageLayout
    v: PageLayout | None
    """None if the values are the keys' first channels."""
    value_dim: int
    max_pages: int
    rows: int
    """The query rows that read each key: a sequence's queries, or their mean if packed, times `H / G`."""
    pool_heads: int
    """The `[rows, lanes]` arrays in the pool: one for each layer, page and head."""
    tree_size: int
    """The `T` of `tree_mask`, or 0 if there is none."""
    rule: LengthRule | None

    @property
    def has_tree(self) -> bool:
        return self.tree_size > 0

    @property
    def layouts(self) -> tuple[PageLayout, ...]:
        """Those of the keys, and of the values if they have pages of their own."""
        return (self.k,) if self.v is None else (self.k, self.v)


# Packed queries cannot be divided by sequence, so then nothing else is.
def _by_row(args: "PagedAttentionArgs") -> str:
    return "BtH" if args.starts is None else "tH"


def _by_sequence(args: "PagedAttentionArgs") -> str:
    return "B" if args.starts is None else GATHERED


def _by_page(args: "PagedAttentionArgs") -> str:
    return args.k.labels if args.starts is None else args.k.labels.replace("B", "b")


class PagedAttentionArgs(Record):
    """No array is empty, and the lengths and the layer are in range. Pages may be missing."""

    q: Array = axes(_by_row)
    """`[B, T, H, D]`."""
    k: Pool = axes(_by_page, name="k_pages")
    v: Pool | None = axes(_by_page, name="v_pages")
    """None if the values are the keys' first `value_dim` channels."""
    page_table: Array = axes(lambda self: f"{_by_sequence(self)}*")
    lengths: Array = axes(_by_sequence)
    q_lengths: Array = axes(_by_sequence)
    layer: Array = axes("")
    logit_scale: Array = axes("H", name="k_scale")
    """`[G]`: the softmax scale times the keys' fp8 scale."""
    v_scale: Array = axes("H")
    """`[G]`."""
    sinks: Array = axes("H")
    """`[H]`, -inf where there is none."""
    start: Array = axes(lambda self: "B*" if self.starts is None else GATHERED, name="key_range")
    """`[B, T]`: a query sees the positions `[start, end)`, within its length. With none, both are 0."""
    end: Array = axes(lambda self: "B*" if self.starts is None else GATHERED, name="key_range's end")
    starts: Array | None = axes(_by_sequence, name="q_offsets")
    """Each sequence's first row if the queries are packed. They are unpacked for the implementation."""
    tree_mask: Array | None = axes(lambda self: f"{_by_sequence(self)}**")
    """bool `[B, T, T]`. The step's rows are the last `q_lengths[b]` positions.

    Of those that are in its range, query `i` sees row `j`, which may come after it, if `tree_mask[b, i, j]`.
    """
    rule: LengthRule | None = static()
    """What gave the ranges, if the lengths were enough. An implementation need not look at it."""
    soft_cap: float | None = static()
    value_dim: int = static()
    k_scales: Pool | None = axes(_by_page, name="k_scale, for each token,", default=None)
    """The scales of `k` if its layout is a bare `CodeLayout`. A `ScaledLayout` has them in its rows."""
    v_scales: Pool | None = axes(_by_page, name="v_scale, for each token,", default=None)
    """The same for `v`. Values that are the keys' first channels have the keys' scales."""

    @property
    def result_axes(self) -> ResultAxes:
        return _by_row(self), _by_row(self)

    def on_one_device(self) -> Self:
        return self.replace(page_table=self.k.local_table(self.page_table))

    @property
    def values(self) -> Pool:
        """The values' own pool, or a view of the keys' that shows only the values."""
        return first_channels(self.k, self.value_dim) if self.v is None else self.v

    @property
    def step_starts(self) -> Array:
        """`[B]`: the position of each sequence's first row in `tree_mask`."""
        return self.lengths - self.q_lengths


def first_channels(pool: Pool, channels: int) -> Pool:
    """A view for reading the first channels of each token. It shares the pool's array."""
    return dataclasses.replace(pool, layout=dataclasses.replace(pool.layout, head_dim=channels))


def group_queries(q: Array, groups: int) -> Array:
    """`[B, T, H, ...]` as `[B, G, T * ratio, ...]`: the rows that read one key head, in query order."""
    batch, queries, heads, *rest = q.shape
    q = q.reshape(batch, queries, groups, heads // groups, *rest).swapaxes(1, 2)
    return q.reshape(batch, groups, queries * heads // groups, *rest)


def ungroup_queries(x: Array, queries: int, heads: int) -> Array:
    """The inverse of `group_queries`. Rows of padding at the end are dropped."""
    batch, groups, _, *rest = x.shape
    x = x[:, :, : queries * heads // groups].reshape(batch, groups, queries, heads // groups, *rest)
    return x.swapaxes(1, 2).reshape(batch, queries, heads, *rest)
