"""`paged_sparse_attention`: sparse attention over a paged KV cache."""

from typing import Literal, TypedDict, Unpack, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.record import Record, static
from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec, SparseSpec
from jaxops._core.key_lists import KeyLists, as_range
from jaxops._core.pool import Pages, as_pool, layout_of
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.attention.tree import Branches, as_tree_mask
from jaxops._ops.masks import as_list_masks, clamp_lengths, visible_keys
from jaxops._ops.sparse import sparse_checks
from jaxops._ops.sparse.operators import PAGED_SPARSE_ATTENTION
from jaxops._ops.sparse.packed import attend_packed, check_room, visible_to_packed


class _Keywords(TypedDict, total=False):
    """The keywords of `paged_sparse_attention` that do not change the type of its result."""

    block_size: int
    causal: bool | None
    tree_mask: ArrayLike | None
    q_lengths: ArrayLike | None
    q_offsets: ArrayLike | None
    key_range: tuple[ArrayLike, ArrayLike] | None
    scale: ArrayLike | None
    sinks: ArrayLike | None
    k_scale: ArrayLike | None
    v_scale: ArrayLike | None
    layer: ArrayLike | None
    implementation: Implementation | None


@overload
def paged_sparse_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    indices: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def paged_sparse_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    indices: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def paged_sparse_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    indices: ArrayLike,
    *,
    return_lse: bool,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
@refuses_symbolic_sizes
def paged_sparse_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    indices: ArrayLike,
    *,
    block_size: int = 1,
    causal: bool | None = None,
    tree_mask: ArrayLike | None = None,
    q_lengths: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`sparse_attention` with its keys and values in pages, for decode and chunked prefill.

    Only the selected tokens are read, so the cost is proportional to their number, whatever the lengths.

    Args:
        q: `[B, T, H, D]`, or `[tokens, H, D]` with `q_offsets`.
        k_pages: `[P, G, page_size, D]` with `H % G == 0`, or the storage of a `PagedKVCache`. It may be fp8.
        v_pages: `[P, G, page_size, Dv]`, likewise; or the int `Dv`, if the values are the keys' first `Dv`
            channels. An int is static.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, the stored tokens.
        indices: `[B, T, K]`, positions in the sequence, as `paged_lightning_indexer` gives them. One outside
            `[0, length)` or on a missing page is an empty slot. A row with no key gives 0.
            `[B, T, G, K]` gives each key head a list of its own.
        block_size: With `n`, index `j` stands for the positions `j * n` to `j * n + n - 1`. Static.
        causal: Whether the positions after a query are empty slots. The queries are their sequence's last
            tokens. By default blocks are cut so, and single positions are attended as listed. Static.
        tree_mask: bool `[B, T, T]`, as in `paged_attention`, in place of the causal mask. The step's rows
            that a query does not see are empty slots.
        q_lengths: `[B]`, how many of the `T` queries are real. The others give 0.
        q_offsets: `[B + 1]`, for packed queries: sequence `b` owns those from `q_offsets[b]` up to
            `q_offsets[b + 1]`. `indices` and the results then have `tokens` in place of `B, T` too.
        key_range: `(start, end)`, each `[B, T]` or `[tokens]`. Positions outside it are empty slots.
        scale: The logits' factor, by default `D ** -0.5`.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        k_scale: A scalar or `[G]`; real keys are `stored * k_scale`.
        v_scale: The same for values. If they are a part of the keys, it is `k_scale` by default.
        return_lse: Whether to return the natural log-sum-exp too: float32 `[B, T, H]`, sinks included.
        layer: Which entry of the pages' leading layer axis to read. It may be traced.
        implementation: `"gpu"`, `"tpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        `[B, T, H, Dv]` in the type of `q`, or that and the log-sum-exp.

    Examples:
        >>> q, pages = jnp.zeros((1, 1, 1, 1)), jnp.array([1.0, 3.0, 5.0, 7.0]).reshape(2, 1, 2, 1)
        >>> jaxops.paged_sparse_attention(q, pages, pages, [[1, 0]], lengths=[3], indices=[[[1, 2]]]).item()
        4.0
    """
    queries = checks.as_floats("q", q)
    table, source = checks.as_page_table(page_table)
    counts, offsets = checks.as_rows("q", queries, "H", "q_lengths", q_lengths, q_offsets, len(table), source)
    keys, index = checks.as_pages("k_pages", k_pages, layer)
    groups, _, dim = keys.shape[-3:]
    if dim != queries.shape[-1]:
        raise ValueError(
            f"q has heads of size {queries.shape[-1]} and k_pages of size {dim}; expected one size"
        )
    sparse_checks.check_heads(queries, groups, "k_pages ([P, G, page_size, D])")
    values = None
    value_dim = checks.as_channels("v_pages", v_pages, dim)
    if value_dim is None:
        values, _ = checks.as_pages("v_pages", v_pages, layer)
        sparse_checks.check_values("v_pages", values, "k_pages", keys)
        value_dim = values.shape[-1]
    elif v_scale is None:
        v_scale = k_scale
    slots, block_size = sparse_checks.as_lists(indices, block_size, queries, groups)
    if offsets is not None:
        check_room(table.shape, keys.shape[-2], block_size)
    lengths = checks.as_per_sequence("lengths", lengths, len(table), source)
    cuts, bounds = as_list_masks(
        queries, causal=causal, key_range=key_range, block_size=block_size, on_pages=True
    )
    tree = as_tree_mask(tree_mask, queries, len(table), causal is None or cuts)
    rows = _Rows(counts, offsets, bounds, tree, causal=cuts and tree is None)
    factors = (
        *sparse_checks.as_softmax(scale, sinks, queries),
        checks.as_per_head("k_scale", 1 if k_scale is None else k_scale, groups, "k_pages"),
        checks.as_per_head("v_scale", 1 if v_scale is None else v_scale, groups, "v_pages"),
    )
    return_lse = checks.as_flag("return_lse", return_lse)

    entry_size = block_size if tree is None else 1  # A tree can hide any key of a block.
    entries = slots.shape[-1] * block_size // entry_size
    sizes = SparseSpec.of(queries, keys, values, value_dim, entries, groups)
    sizes = sizes.with_lists(entry_size, slots.ndim == queries.ndim, rows.need_ranges(block_size))
    layouts = [layout_of(pages) for pages in (keys, values) if pages is not None]
    spec = PagedSparseSpec(sparse_checks.on_one_device(sizes, queries), layouts)
    plan = choose(PAGED_SPARSE_ATTENTION, implementation, (queries, keys), spec)
    options = (value_dim, block_size, sinks is not None)
    arrays = (queries, keys, values, table, lengths, slots, rows, index, factors)
    out, lse = call(_attend, plan, options, *arrays)
    return (out, lse) if return_lse else out


class _Rows(Record):
    """The arguments that say where the queries stand, and what they may see."""

    q_lengths: Array | None
    q_offsets: Array | None
    key_range: tuple[Array, Array] | None
    tree_mask: Array | None
    causal: bool = static()

    def need_ranges(self, block_size: int) -> bool:
        """A tree's lists hold only keys that are seen, so they need no other mask than the caller's range."""
        is_cut = self.causal or block_size > 1 or self.q_lengths is not None
        return self.key_range is not None or (is_cut and self.tree_mask is None)


def _attend(
    plan: Plan[PagedSparseAttentionArgs, tuple[Array, Array]],
    options: tuple[int, int, bool],
    q: Array,
    k_pages: Pages,
    v_pages: Pages | None,
    page_table: Array,
    lengths: Array,
    indices: Array,
    rows: _Rows,
    layer: Array | None,
    factors: tuple[Array, Array, Array, Array],
) -> tuple[Array, Array]:
    value_dim, block_size, has_sinks = options
    k = as_pool(k_pages)
    v = None if v_pages is None else as_pool(v_pages)
    scale, sinks, k_scale, v_scale = factors
    if 0 in (indices.size, page_table.size, k.data.size):
        return jnp.zeros((*q.shape[:-1], value_dim), q.dtype), jnp.broadcast_to(sinks, q.shape[:-1])

    page_size = k.layout.page_size
    capacity = page_table.shape[1] * page_size
    layer, exists = checks.clamp_layer(layer, k.shape[0])
    lengths = jnp.where(exists, checks.clamp_counts("lengths", lengths, len(page_table), capacity), 0)
    page_table = checks.check_page_ids(page_table, k.pages, page_size, 0, lengths)
    indices = sparse_checks.check_indices(indices, capacity, block_size)
    logit_scale, v_scale = (jnp.broadcast_to(x, (k.heads,)) for x in (scale * k_scale, v_scale))
    args = PagedSparseAttentionArgs(
        q, k, v, layer, page_table, lengths, indices, logit_scale, v_scale, sinks, value_dim
    )
    runs = None if rows.q_offsets is None else checks.clamp_offsets("q_offsets", rows.q_offsets, len(q))
    if rows.need_ranges(block_size):
        if runs is None:
            q_lengths = clamp_lengths("q_lengths", rows.q_lengths, q)
            bounds = visible_keys(q.shape[1], q_lengths, lengths, rows.causal, rows.key_range)
        else:
            bounds = visible_to_packed(len(q), *runs, lengths, rows.causal, rows.key_range)
        args = args.replace(key_range=as_range(*bounds, q.shape[:-2], capacity), block_size=block_size)
    if rows.tree_mask is not None:
        branches = Branches.of(rows.tree_mask, lengths, q, rows.q_lengths, runs)
        keys = KeyLists(indices, block_size, None, capacity).keys()
        args = args.replace(indices=branches.keep(plan, keys), block_size=1)

    def attend(sinks: Array) -> tuple[Array, Array]:
        with_sinks = args.replace(sinks=sinks)
        return plan.run(with_sinks) if runs is None else attend_packed(plan, with_sinks, *runs)

    return with_finite_sinks(attend, sinks) if has_sinks else attend(sinks)
