"""`paged_sparse_attention`: sparse attention over a paged KV cache."""

from typing import Literal, NamedTuple, Unpack, overload

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.args.sparse import PagedSparseAttentionArgs, PagedSparseSpec, SparseSpec
from jaxops._core.key_lists import KeyLists
from jaxops._core.pool import Pages
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.attention.stored import Stored, as_stored
from jaxops._ops.masks import MaskKeywords, cuts_lists
from jaxops._ops.paged_step import Step, as_step
from jaxops._ops.sparse.operators import PAGED_SPARSE_ATTENTION
from jaxops._ops.sparse.packed import attend_packed, check_room


class _Keywords(MaskKeywords, total=False):
    """The keywords of `paged_sparse_attention` that do not change the type of its result."""

    block_size: int
    causal: bool | None
    tree_mask: ArrayLike | None
    q_lengths: ArrayLike | None
    q_offsets: ArrayLike | None
    scale: ArrayLike | None
    soft_cap: float | None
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
    window: int | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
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
        lengths: `[B]`, the stored keys.
        indices: `[B, T, K]`, positions in the sequence, as `paged_lightning_indexer` gives them. One outside
            `[0, length)` or on a missing page is an empty slot. A row with no key gives 0.
            `[B, T, G, K]` gives each key head a list of its own.
        block_size: With `n`, index `j` stands for the positions `j * n` to `j * n + n - 1`. Static.
        causal: Whether the positions after a query are empty slots. By default blocks are cut so, and single
            positions are attended as listed, unless `window`, `q_positions` or `compression` is given.
            Static.
        tree_mask: bool `[B, T, T]`, as in `paged_attention`, in place of the causal mask. The step's rows
            that a query does not see are empty slots.
        q_lengths: `[B]`, how many of the `T` queries are real. The others give 0.
        q_offsets: `[B + 1]`, for packed queries: sequence `b` owns those from `q_offsets[b]` up to
            `q_offsets[b + 1]`. `indices` and the results then have `tokens` in place of `B, T` too.
        window: Positions before a causal query's last `window` tokens are empty slots. Static.
        key_range: `(start, end)`, each `[B, T]` or `[tokens]`. Positions outside it are empty slots.
        q_positions: `[T]`, `[B, T]` or `[tokens]`, where each query stands. A negative one sees nothing. By
            default the queries are their sequence's last tokens.
        compression: How many tokens a key stands for, as in `range_attention`. Static; needs `q_positions`.
        scale: The logits' factor, by default `D ** -0.5`.
        soft_cap: Scaled logits `x` become `soft_cap * tanh(x / soft_cap)`. Static.
        sinks: `[H]`, one more logit per head that joins the softmax's denominator only.
        k_scale: A scalar or `[G]`; real keys are `stored * k_scale`. For plain fp8 or int8 pages it may be
            float32 `[P, G, page_size, D // n]`, one for each `n` channels of each token. int8 needs that.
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
    keys, index = checks.as_pages("k_pages", k_pages, layer, int8=True)
    block_size = checks.as_static_int("block_size", block_size, 1)
    given = MaskKeywords(window=window, key_range=key_range, q_positions=q_positions, compression=compression)
    is_tree = tree_mask is not None
    step = as_step(
        queries,
        keys,
        index,
        page_table,
        lengths,
        q_lengths=q_lengths,
        q_offsets=q_offsets,
        tree_mask=tree_mask,
        causal=cuts_lists(causal, block_size, on_pages=True, **given) or (is_tree and causal is None),
        **given,
    )
    groups, _, dim = keys.shape[-3:]
    if dim != queries.shape[-1]:
        raise ValueError(
            f"q has heads of size {queries.shape[-1]} and k_pages of size {dim}; expected one size"
        )
    attention_checks.check_heads(queries, groups, "k_pages ([P, G, page_size, D])")
    stored = as_stored(keys, v_pages, k_scale, v_scale, layer)
    values = None if stored.values is None else stored.values.pages
    slots, block_size = attention_checks.as_lists(indices, block_size, queries, groups)
    if step.q_offsets is not None:
        check_room(step.page_table.shape, keys.shape[-2], block_size)
    factors = attention_checks.as_softmax(scale, sinks, queries)
    soft_cap = attention_checks.as_soft_cap(soft_cap)
    return_lse = checks.as_flag("return_lse", return_lse)

    entry_size = 1 if is_tree else block_size  # A tree can hide any key of a block.
    entries = slots.shape[-1] * block_size // entry_size
    sizes = SparseSpec.of(queries, keys, values, stored.value_dim, entries, groups, soft_cap)
    sizes = sizes.with_lists(entry_size, slots.ndim == queries.ndim, has_range=entry_size > 1)
    spec = PagedSparseSpec(attention_checks.on_one_device(sizes, queries), stored.layouts)
    plan = choose(PAGED_SPARSE_ATTENTION, implementation, (queries, keys), spec)
    options = _Options(block_size, soft_cap, has_sinks=sinks is not None)
    out, lse = call(_attend, plan, options, queries, stored, step, slots, factors)
    return (out, lse) if return_lse else out


class _Options(NamedTuple):
    block_size: int
    soft_cap: float | None
    has_sinks: bool


def _hides_listed_keys(step: Step) -> bool:
    """Whether the masks hide more than the keys past the lengths, which no implementation reads."""
    masks = step.masks
    return masks.causal or not masks.follows_from_lengths or step.q_lengths is not None


def _within(positions: Array, start: Array, end: Array) -> Array:
    """The queries' lists, with -1 for each position outside its query's range."""
    start, end = (lax.expand_dims(x, range(x.ndim, positions.ndim)) for x in (start, end))
    return jnp.where((positions >= start) & (positions < end), positions, -1)


def _attend(
    plan: Plan[PagedSparseAttentionArgs, tuple[Array, Array]],
    options: _Options,
    q: Array,
    stored: Stored,
    step: Step,
    indices: Array,
    factors: tuple[Array, Array],
) -> tuple[Array, Array]:
    scale, sinks = factors
    operands = stored.operands(scale)
    k = operands["k"]
    if 0 in (indices.size, step.page_table.size, k.data.size, stored.value_dim):
        return jnp.zeros((*q.shape[:-1], stored.value_dim), q.dtype), jnp.broadcast_to(sinks, q.shape[:-1])

    visible = step.visible(q, k)
    block_size = options.block_size
    capacity = step.page_table.shape[1] * k.layout.page_size
    indices = attention_checks.check_indices(indices, capacity, block_size)
    if visible.tree_mask is not None:
        indices = visible.branches.keep(plan, KeyLists(indices, block_size, None, capacity).keys())
        block_size = 1
    if block_size == 1 and _hides_listed_keys(step):  # Only a block can be hidden in part, and needs a range.
        indices = _within(indices, visible.start, visible.end)
    args = PagedSparseAttentionArgs(
        q=q,
        layer=visible.layer,
        page_table=visible.page_table,
        lengths=visible.lengths,
        indices=indices,
        sinks=sinks,
        key_range=None if block_size == 1 else jnp.stack([visible.start, visible.end], -1),
        block_size=block_size,
        soft_cap=options.soft_cap,
        **operands,
    )

    def attend(sinks: Array) -> tuple[Array, Array]:
        if visible.starts is None:
            return plan.run(args.replace(sinks=sinks))
        return attend_packed(plan, args.replace(sinks=sinks), visible.starts, visible.q_lengths)

    return with_finite_sinks(attend, sinks) if options.has_sinks else attend(sinks)
