"""The normalised form of a `paged_attention` call, which every implementation takes."""

from typing import NamedTuple

from jax import Array

from jaxops._core.pool import Pool


class Problem(NamedTuple):
    """No array is empty, and lengths and the layer are in range. Page ids are as the caller gave them."""

    q: Array
    """`[B, T, H, D]`."""
    k: Pool
    v: Pool
    page_table: Array
    lengths: Array
    q_lengths: Array
    layer: Array
    logit_scale: Array
    """`[G]`: the softmax scale times the keys' fp8 scale."""
    v_scale: Array
    """`[G]`."""
    sinks: Array
    """`[H]`, -inf where there is none."""


class Masking(NamedTuple):
    causal: bool
    window: int | None
    soft_cap: float | None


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
