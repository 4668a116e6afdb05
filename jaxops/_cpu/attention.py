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
    arrays: tuple[Array, ...]
    """The keys, the values, the layer, the page table, each key head's scale of its logits and of its values,
    and the keys' and the values' scales for each token, which are empty unless they come beside the pages."""
    k: library.Layout
    v: library.Layout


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
    table, ones = jnp.arange(len(k), dtype=jnp.int32)[:, None], jnp.ones(k.shape[2], jnp.float32)
    layouts = library.describe_sequences(k), library.describe_sequences(v)._replace(dim=args.value_dim)
    stored = _Stored((k, v, jnp.int32(0), table, args.scale * ones, ones, ones[:0], ones[:0]), *layouts)
    return _attend(args, stored, _Seen(args.start, args.end), target)


def _paged(args: PagedAttentionArgs | PagedSparseAttentionArgs, v: Pool) -> _Stored:
    arrays = (args.k.data, v.data, args.layer, args.page_table, args.logit_scale, args.v_scale)
    beside = (args.k_scales, args.k_scales if args.v is None else args.v_scales)
    scales = (jnp.zeros(0, jnp.float32) if x is None else x.data for x in beside)
    return _Stored((*arrays, *scales), library.describe(args.k), library.describe(v))


def _attend(
    args: PagedAttentionArgs | PagedSparseAttentionArgs | RangeAttentionArgs,
    stored: _Stored,
    seen: _Seen,
    target: Target,
) -> tuple[Array, Array]:
    rows = args.q.shape[:3]
    indices = jnp.zeros(0, jnp.int32) if seen.indices is None else seen.indices
    out, lse = library.call(
        "jaxops_attention",
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*rows, stored.v.dim), rows)],
        *(args.q.astype(jnp.float32), args.sinks, *stored.arrays, seen.start, seen.end, indices, *seen.tree),
        k_layout=stored.k,
        v_layout=stored.v,
        soft_cap=np.float32(args.soft_cap or 0),
        batch_invariant=target.batch_invariant,
        most_lanes=library.most_lanes(target),
    )
    return out.astype(args.q.dtype), lse
