"""The arguments of `paged_attention`."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import GATHERED, Record, ResultAxes, axes, static
from jaxops._core.pool import PageLayout, Pool


class Masking(NamedTuple):
    causal: bool
    window: int | None
    soft_cap: float | None


class PagedAttentionSpec(NamedTuple):
    """What a kernel is told of a call, to say if it supports it."""

    q_dtype: jnp.dtype
    k: PageLayout
    v: PageLayout
    max_pages: int
    rows: int
    """The query rows that read each key: a sequence's queries, or their mean if packed, times `H / G`."""
    pool_heads: int
    """The `[rows, lanes]` arrays in the pool: one for each layer, page and head."""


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
    v: Pool = axes(_by_page, name="v_pages")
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
    starts: Array | None = axes(_by_sequence, name="q_offsets")
    """Each sequence's first row if `q` is packed. It is unpacked before an implementation sees it."""
    masking: Masking = static()

    @property
    def result_axes(self) -> ResultAxes:
        return _by_row(self), _by_row(self)

    def on_one_device(self) -> Self:
        return self.replace(page_table=self.k.local_table(self.page_table))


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
