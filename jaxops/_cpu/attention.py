"""Binds `native/attention.h`: `paged_attention` and `paged_sparse_attention` for few query rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.args.attention import PagedAttentionArgs, PagedAttentionSpec, first_channels
from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec
from jaxops._core.fused_pool import FusedLayout
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaled_rows import CodeLayout
from jaxops._core.target import Support, Target
from jaxops._cpu import library

_MOST_ROWS = 128
"""With more query rows for each key, the products bound the call, and not the memory."""


def _unreadable(*layouts: PageLayout) -> str | None:
    if any(isinstance(layout, CodeLayout) for layout in layouts):
        return "the kernel does not read pages with a scale for each token"
    return library.unreadable(*layouts)


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    drawback = f"{spec.rows} query rows share each key, so the matmul bounds the call"
    # XLA would have to transpose each block of a fused pool, and to convert the whole of an fp8 one.
    is_slower = spec.rows > _MOST_ROWS and not (target.batch_invariant or isinstance(spec.k, FusedLayout))
    return Support(_unreadable(*spec.layouts), drawback if is_slower else None)


def sparse_support(spec: PagedSparseSpec, target: Target) -> Support:
    if spec.sparse.per_group:
        return Support("the kernel takes one list of indices for all key heads")
    return Support(_unreadable(*spec.layouts))


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    no_indices = jnp.zeros(0, jnp.int32)
    tree = () if args.tree_mask is None else (args.tree_mask, args.step_starts)
    return _attend(args, args.values, (args.start, args.end, no_indices), tree, target)


def paged_sparse_attention(args: PagedSparseAttentionArgs, target: Target) -> tuple[Array, Array]:
    v = first_channels(args.k, args.value_dim) if args.v is None else args.v
    end = jnp.broadcast_to(args.lengths[:, None], args.q.shape[:2])
    return _attend(args, v, (jnp.zeros_like(end), end, args.lists().keys()), (), target)


def _attend(
    args: PagedAttentionArgs | PagedSparseAttentionArgs,
    v: Pool,
    seen: tuple[Array, Array, Array],
    tree: tuple[Array, ...],
    target: Target,
) -> tuple[Array, Array]:
    """`seen` is each query's first position, its end, and its indices, which are empty if it is dense.

    `tree` is empty, or the mask and the position at which each sequence's step starts.
    """
    rows = args.q.shape[:3]
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*rows, v.layout.head_dim), rows)]
    out, lse = library.call(
        "jaxops_attention",
        results,
        *(args.q.astype(jnp.float32), args.k.data, v.data, args.layer, args.page_table, *seen),
        *(args.logit_scale, args.v_scale, args.sinks, *tree),
        k_layout=library.describe(args.k.layout),
        v_layout=library.describe(v.layout),
        soft_cap=np.float32(args.soft_cap or 0),
        batch_invariant=target.batch_invariant,
        most_lanes=library.most_lanes(target),
    )
    return out.astype(args.q.dtype), lse
