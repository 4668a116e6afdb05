"""`paged_sparse_attention`: sparse attention over a paged KV cache."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.sparse import Heads, PagedSparse
from jaxops._core.pool import Pages, Pool, as_pool, layout_of
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import Implementation, Plan, choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.sparse import sparse_checks
from jaxops._parallel.per_shard import spread
from jaxops._xla import sparse_attention as xla
from jaxops.reference import sparse_attention as reference


@refuses_symbolic_sizes
def paged_sparse_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    indices: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """`sparse_attention` with its keys and values in pages, for decode and chunked prefill.

    Only the selected tokens are read, so time follows `T * K` and not the lengths.

    Args:
        q: `[B, T, H, D]`.
        k_pages: `[P, G, page_size, D]` with `H % G == 0`, or the storage of a `PagedKVCache`. It may be fp8.
        v_pages: `[P, G, page_size, Dv]`, likewise; or the int `Dv`, if the values are the keys' first `Dv`
            channels. An int is static.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, the stored tokens.
        indices: `[B, T, K]`, positions in the sequence, as `paged_lightning_indexer` gives them. One outside
            `[0, length)` or on a missing page is an empty slot. A row with no key gives 0.
        scale: The logits' factor, by default `D ** -0.5`.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        k_scale: A scalar or `[G]`; real keys are `stored * k_scale`.
        v_scale: The same for values. If they are a part of the keys, it is `k_scale` by default.
        return_lse: Whether to return the natural log-sum-exp too: float32 `[B, T, H]`, sinks included.
        layer: Which entry of the pages' leading layer axis to read. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        `[B, T, H, Dv]` in the type of `q`, or that and the log-sum-exp.

    Example:
        >>> q, pages = jnp.zeros((1, 1, 1, 1)), jnp.array([1.0, 3.0, 5.0, 7.0]).reshape(2, 1, 2, 1)
        >>> jaxops.paged_sparse_attention(q, pages, pages, [[1, 0]], lengths=[3], indices=[[[1, 2]]]).item()
        4.0
    """
    queries = checks.as_floats("q", q)
    checks.check_rank("q", queries, "B, T, H, D")
    keys, index = checks.as_pages("k_pages", k_pages, layer)
    groups, _, dim = keys.shape[-3:]
    if dim != queries.shape[3]:
        raise ValueError(
            f"q has heads of size {queries.shape[3]} and k_pages of size {dim}; expected one size"
        )
    sparse_checks.check_heads(queries, groups, "k_pages ([P, G, page_size, D])")
    values, value_dim = None, sparse_checks.as_channels("v_pages", v_pages, dim)
    if value_dim is None:
        values, _ = checks.as_pages("v_pages", v_pages, layer)
        sparse_checks.check_values("v_pages", values, "k_pages", keys)
        value_dim = values.shape[-1]
    elif v_scale is None:
        v_scale = k_scale
    table, source = checks.as_page_table(page_table)
    if len(queries) != len(table):
        raise ValueError(f"q has {len(queries)} sequences but {source}; both need one per sequence")
    lengths = checks.as_per_sequence("lengths", lengths, len(table), source)
    slots = checks.as_slots("indices", indices, queries)
    factors = (
        *sparse_checks.as_softmax(scale, sinks, queries),
        checks.as_per_head("k_scale", 1 if k_scale is None else k_scale, groups, "k_pages"),
        checks.as_per_head("v_scale", 1 if v_scale is None else v_scale, groups, "v_pages"),
    )
    return_lse = checks.as_flag("return_lse", return_lse)

    heads = sparse_checks.on_one_device(
        Heads.of(queries, keys, values, value_dim, slots.shape[2], groups), queries
    )
    layouts = [layout_of(pages) for pages in (keys, values) if pages is not None]
    plan = choose("paged_sparse_attention", implementation, (queries, keys), heads, layouts)
    out, lse = call(
        _attend,
        plan,
        (value_dim, sinks is not None),
        queries,
        keys,
        values,
        table,
        lengths,
        slots,
        index,
        factors,
    )
    return (out, lse) if return_lse else out


def _attend(
    plan: Plan,
    options: tuple[int, bool],
    q: Array,
    k_pages: Pages,
    v_pages: Pages | None,
    page_table: Array,
    lengths: Array,
    indices: Array,
    layer: Array | None,
    factors: tuple[Array, Array, Array, Array],
) -> tuple[Array, Array]:
    value_dim, has_sinks = options
    k, v = as_pool(k_pages), None if v_pages is None else as_pool(v_pages)
    scale, sinks, k_scale, v_scale = factors
    if 0 in (indices.size, page_table.size, k.data.size):
        return jnp.zeros((*q.shape[:3], value_dim), q.dtype), jnp.broadcast_to(sinks, q.shape[:3])

    page_size = k.layout.page_size
    capacity = page_table.shape[1] * page_size
    layer, exists = checks.clamp_layer(layer, k.shape[0])
    lengths = jnp.where(exists, checks.clamp_counts("lengths", lengths, len(q), capacity), 0)
    page_table = checks.check_page_ids(page_table, k.pages, page_size, 0, lengths)
    indices = sparse_checks.check_indices(indices, capacity)
    scales = [jnp.broadcast_to(x, (k.heads,)) for x in (scale * k_scale, v_scale)]
    axes = {"q": "BTH", "k_pages": k.labels, "v_pages": k.labels, "layer": "", "page_table": "B*"}
    axes |= {"lengths": "B", "indices": "BT", "k_scale": "H", "v_scale": "H", "sinks": "H"}
    run = spread(plan, functools.partial(_attend_shard, plan, value_dim), ("BTH", "BTH"), **axes)
    attend = functools.partial(run, q, k, v, layer, page_table, lengths, indices, *scales)
    return with_finite_sinks(attend, sinks) if has_sinks else attend(sinks)


def _attend_shard(
    plan: Plan,
    value_dim: int,
    q: Array,
    k: Pool,
    v: Pool | None,
    layer: Array,
    page_table: Array,
    lengths: Array,
    indices: Array,
    *factors: Array,
) -> tuple[Array, Array]:
    entry, offset = jnp.divmod(jnp.maximum(indices, 0), k.layout.page_size)
    page = jnp.take_along_axis(k.local_table(page_table)[:, None], entry, 2, mode="clip")
    filled = (indices >= 0) & (indices < lengths[:, None, None]) & (page >= 0) & (page < k.pages)
    problem = PagedSparse(q, k, v, layer, jnp.where(filled, page, -1), offset, *factors)
    attend = plan.resolve(
        functools.partial(xla.paged_sparse_attention, target=plan.target), _attend_by_formula
    )
    return attend(problem, value_dim)


def _attend_by_formula(problem: PagedSparse, value_dim: int) -> tuple[Array, Array]:
    """The whole layer counts as one sequence, which all the queries share."""
    pools = (problem.k, problem.k if problem.v is None else problem.v)
    k, v = (pool.read_layer(problem.layer).swapaxes(1, 2).astype(jnp.float32) for pool in pools)
    k, v = (x.reshape(1, -1, *x.shape[2:]) for x in (k, v[..., :value_dim]))
    token = (problem.page * problem.k.layout.page_size + problem.offset).reshape(1, -1, problem.page.shape[2])
    q, v = problem.q.reshape(1, -1, *problem.q.shape[2:]), v * problem.v_scale.reshape(1, 1, -1, 1)
    out, lse = reference.sparse_attention(q, k, v, token, token >= 0, problem.logit_scale, problem.sinks)
    return out.reshape(*problem.q.shape[:3], -1), lse.reshape(problem.q.shape[:3])
