"""Binds `native/attention.h`: the two paged attentions, and the forward pass of `range_attention`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.args.attention import PagedAttentionArgs, PagedAttentionSpec, first_channels
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeSpec
from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec
from jaxops._core.pool import Pool
from jaxops._core.target import Support, Target
from jaxops._cpu import library


class _Stored(NamedTuple):
    k: Array
    v: Array
    k_layout: library.Layout
    v_layout: library.Layout
    layer: Array
    page_table: Array
    logit_scale: Array
    """`[G]`, as is `v_scale`."""
    v_scale: Array
    k_scales: Pool | None = None
    """Each token's, if they come beside the pages."""
    v_scales: Pool | None = None


class _Seen(NamedTuple):
    """Each query's first position and its end, and those between that it takes, if it is sparse."""

    start: Array
    end: Array
    indices: Array | None = None
    tree: tuple[Array, ...] = ()
    """The mask of a step of drafts, and the position at which each sequence's step starts."""


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    return Support(library.unreadable(*spec.layouts))


def range_support(spec: RangeSpec, target: Target) -> Support:
    return Support()  # It reads every type that the operator takes.


def sparse_support(spec: PagedSparseSpec, target: Target) -> Support:
    if spec.sparse.per_group:
        return Support("the kernel takes one list of indices for all key heads")
    return Support(library.unreadable(*spec.layouts))


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    tree = () if args.tree_mask is None else (args.tree_mask, args.step_starts)
    return _attend(args, _paged(args, args.values), _Seen(args.start, args.end, tree=tree), target)


def paged_sparse_attention(args: PagedSparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    v = first_channels(args.k, args.value_dim) if args.v is None else args.v
    end = jnp.broadcast_to(args.lengths[:, None], args.q.shape[:2])
    return _attend(args, _paged(args, v), _Seen(jnp.zeros_like(end), end, args.lists().keys()), target)


def range_attention(args: RangeAttentionArgs, target: Target) -> tuple[Array, Array]:
    """Each sequence is one page."""
    k, v = args.k, args.k if args.v is None else args.v
    ones = jnp.ones(k.shape[2], jnp.float32)
    stored = _Stored(
        k,
        v,
        k_layout=library.describe_sequences(k),
        v_layout=library.describe_sequences(v)._replace(dim=args.value_dim),
        layer=jnp.int32(0),
        page_table=jnp.arange(len(k), dtype=jnp.int32)[:, None],
        logit_scale=args.scale * ones,
        v_scale=ones,
    )
    return _attend(args, stored, _Seen(args.start, args.end), target)


def _paged(args: PagedAttentionArgs | PagedSparseAttentionArgs, v: Pool) -> _Stored:
    return _Stored(
        args.k.data,
        v.data,
        k_layout=library.describe(args.k),
        v_layout=library.describe(v),
        layer=args.layer,
        page_table=args.page_table,
        logit_scale=args.logit_scale,
        v_scale=args.v_scale,
        k_scales=args.k_scales,
        v_scales=args.k_scales if args.v is None else args.v_scales,
    )


def _attend(
    args: PagedAttentionArgs | PagedSparseAttentionArgs | RangeAttentionArgs,
    stored: _Stored,
    seen: _Seen,
    target: Target,
) -> tuple[Array, Array]:
    rows = args.q.shape[:3]
    indices = jnp.zeros(0, jnp.int32) if seen.indices is None else seen.indices
    scales = [jnp.zeros(0, jnp.float32) if x is None else x.data for x in (stored.k_scales, stored.v_scales)]
    out, lse = library.call(
        "jaxops_attention",
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*rows, stored.v_layout.dim), rows)],
        *(args.q.astype(jnp.float32), args.sinks, stored.k, stored.v, stored.layer, stored.page_table),
        *(stored.logit_scale, stored.v_scale, *scales, seen.start, seen.end, indices, *seen.tree),
        k_layout=stored.k_layout,
        v_layout=stored.v_layout,
        soft_cap=np.float32(args.soft_cap or 0),
        batch_invariant=target.batch_invariant,
        most_lanes=library.most_lanes(target),
    )
    return out.astype(args.q.dtype), lse
