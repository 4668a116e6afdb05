"""`paged_attention`: decode and chunked prefill over a paged KV cache."""

import functools
import math
from typing import Any, Literal, TypedDict, Unpack, overload

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.attention import Masking, PagedAttentionArgs, PagedAttentionSpec
from jaxops._core.pool import Pages, as_pool, layout_of
from jaxops._core.sizes import ceil_div, floor_pow2
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.operators import PAGED_ATTENTION
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.attention.tree import as_tree_mask, check_fits, within_window
from jaxops._ops.masks import as_window
from jaxops._ops.packed import PackedChunks, most_chunks

# A packed batch is cut into chunks of about its mean sequence's queries, within these many rows per key
# head. Fewer would reread a long prompt's keys too often; more would be mostly padding beside decodes.
_PACKED_ROWS = (64, 512)


class _Keywords(TypedDict, total=False):
    """The keywords of `paged_attention` that do not change the type of its result."""

    q_lengths: ArrayLike | None
    q_offsets: ArrayLike | None
    causal: bool
    tree_mask: ArrayLike | None
    scale: ArrayLike | None
    window: int | None
    soft_cap: float | None
    sinks: ArrayLike | None
    k_scale: ArrayLike | None
    v_scale: ArrayLike | None
    layer: ArrayLike | None
    implementation: Implementation | None


@overload
def paged_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def paged_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def paged_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_lse: bool,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
@refuses_symbolic_sizes
def paged_attention(
    q: ArrayLike,
    k_pages: Pages,
    v_pages: Pages | int,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    q_lengths: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    causal: bool = True,
    tree_mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`softmax(scale * q @ k.T) @ v` over each sequence's pages, for decode, prefill or a mix of both.

    Query `i` of sequence `b` stands at position `lengths[b] - q_lengths[b] + i`. Tokens on a missing page
    are not attended, and a row with nothing to attend gives 0. The cost is proportional to the tokens
    stored, not to the table's width. This is for inference: it has no derivative.

    Args:
        q: `[B, T, H, D]`, or `[tokens, H, D]` with `q_offsets`.
        k_pages: `[P, G, page_size, D]` with `H % G == 0`, or the storage of a `PagedKVCache`.
        v_pages: `[P, G, page_size, Dv]`, likewise; or the int `Dv`, if the values are the keys' first `Dv`
            channels, which are then read once. An int is static.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, the stored tokens, the queries' own included.
        q_lengths: `[B]`, how many of its `T` queries each sequence has; by default all.
        q_offsets: `[B + 1]`, in place of `q_lengths`, for packed queries: sequence `b` owns those from
            `q_offsets[b]` up to `q_offsets[b + 1]`. The results are packed the same way.
        causal: Whether a query sees only the positions up to its own.
        tree_mask: bool `[B, T, T]`, for a step that is a tree of draft tokens. Query `i` sees the keys from
            before the step, and the step's row `j` if `tree_mask[b, i, j]`. For `window`, a row stands at the
            step's start plus the number of other rows that it sees. With `q_offsets`, `T` is the most
            queries that a sequence may have.
        scale: The logits' factor, by default `D ** -0.5`.
        window: A query sees only the last `window` positions, its own included. Static; needs `causal`.
        soft_cap: Scaled logits `x` become `soft_cap * tanh(x / soft_cap)`. Static.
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
        >>> jaxops.paged_attention(q, pages, pages, page_table=[[1, 0]], lengths=[2]).item()
        6.0
    """
    queries = checks.as_floats("q", q)
    k_pages, index = checks.as_pages("k_pages", k_pages, layer)
    values = None
    value_dim = checks.as_channels("v_pages", v_pages, k_pages.shape[-1])
    if value_dim is None:
        values, _ = checks.as_pages("v_pages", v_pages, layer)
        value_dim = values.shape[-1]
    elif v_scale is None:
        v_scale = k_scale
    table, source = checks.as_page_table(page_table)
    lengths = checks.as_per_sequence("lengths", lengths, len(table), source)
    rows = checks.as_rows("q", queries, "H", "q_lengths", q_lengths, q_offsets, len(table), source)
    _check_heads(queries, k_pages, values)
    heads, head_dim = queries.shape[-2:]
    groups = k_pages.shape[-3]
    factors = (
        checks.as_per_head("scale", max(head_dim, 1) ** -0.5 if scale is None else scale),
        checks.as_per_head("k_scale", 1 if k_scale is None else k_scale, groups, "k_pages"),
        checks.as_per_head("v_scale", 1 if v_scale is None else v_scale, groups, "v_pages"),
        checks.as_per_head("sinks", sinks, heads, "q"),
    )
    masking = _check_masking(causal, window, soft_cap, table.shape[1] * k_pages.shape[-2])
    tree = as_tree_mask(tree_mask, queries, len(table), masking.causal)
    return_lse = checks.as_flag("return_lse", return_lse)

    each = queries.shape[1] if queries.ndim == 4 else ceil_div(len(queries), max(len(table), 1))
    tree_size = 0 if tree is None else tree.shape[1]
    spec = PagedAttentionSpec(
        queries.dtype,
        layout_of(k_pages),
        None if values is None else layout_of(values),
        value_dim,
        max_pages=table.shape[1],
        rows=(tree_size or each) * heads // groups,
        pool_heads=math.prod(k_pages.shape[:-2]),
        tree_size=tree_size,
    )
    plan = choose(PAGED_ATTENTION, implementation, (queries, k_pages), spec)
    arrays = (queries, k_pages, values, table, lengths, *rows, tree, index, factors)
    out, lse = call(_attend, plan, (masking, value_dim), *arrays, differentiable=False)
    return (out, lse) if return_lse else out


def _check_heads(q: Array, k_pages: Pages, v_pages: Pages | None) -> None:
    heads, head_dim = q.shape[-2:]
    groups = k_pages.shape[-3]
    if v_pages is not None and k_pages.shape[:-1] != v_pages.shape[:-1]:
        raise ValueError(
            f"k_pages has shape {k_pages.shape} but v_pages has {v_pages.shape}; "
            "only the last axis may differ"
        )
    if head_dim != k_pages.shape[-1] or head_dim == 0:
        raise ValueError(
            f"q has heads of size {head_dim} and k_pages of size {k_pages.shape[-1]}; "
            "expected one size, above 0"
        )
    if groups == 0 or heads % groups:
        raise ValueError(
            f"q has {heads} heads, which is not a multiple of the {groups} in k_pages ([P, G, page_size, D])"
        )


def _check_masking(causal: Any, window: Any, soft_cap: Any, capacity: int) -> Masking:
    causal = checks.as_flag("causal", causal)
    window = as_window(window, causal)
    if window is not None and window >= capacity:
        window = None
    if soft_cap is not None:
        checks.check_static("soft_cap", soft_cap)
        soft_cap = checks.as_per_head("soft_cap", soft_cap).item()
        if not 0 < soft_cap < math.inf:
            raise ValueError(f"soft_cap is {soft_cap}; expected a finite number above 0, or None for no cap")
    return Masking(causal, window, soft_cap)


def _attend(
    plan: Plan[PagedAttentionArgs, tuple[Array, Array]],
    options: tuple[Masking, int],
    q: Array,
    k_pages: Pages,
    v_pages: Pages | None,
    page_table: Array,
    lengths: Array,
    q_lengths: Array | None,
    q_offsets: Array | None,
    tree_mask: Array | None,
    layer: Array | None,
    factors: tuple[Array, Array, Array, Array | None],
) -> tuple[Array, Array]:
    masking, value_dim = options
    k = as_pool(k_pages)
    v = None if v_pages is None else as_pool(v_pages)
    scale, k_scale, v_scale, given_sinks = factors
    sinks = jnp.broadcast_to(np.float32(-np.inf) if given_sinks is None else given_sinks, q.shape[-2:-1])
    out_shape = (*q.shape[:-1], value_dim)
    if 0 in (q.size, page_table.size, k.data.size, value_dim):
        return jnp.zeros(out_shape, q.dtype), jnp.broadcast_to(sinks, q.shape[:-1])

    sequences = len(page_table)
    page_size = k.layout.page_size
    layer, exists = checks.clamp_layer(layer, k.shape[0])
    lengths = checks.clamp_counts("lengths", lengths, sequences, page_table.shape[1] * page_size)
    lengths = jnp.where(exists, lengths, 0)
    if q_offsets is None:
        starts = None
        q_lengths = jnp.int32(q.shape[1]) if q_lengths is None else q_lengths
        q_lengths = checks.clamp_counts("q_lengths", q_lengths, sequences, q.shape[1])
    else:
        starts, q_lengths = checks.clamp_offsets("q_offsets", q_offsets, len(q))
        if tree_mask is not None:
            q_lengths = check_fits(q_lengths, tree_mask)
    page_table = checks.check_page_ids(page_table, k.pages, page_size, 0, lengths)
    logit_scale, v_scale = (jnp.broadcast_to(x, (k.heads,)) for x in (scale * k_scale, v_scale))
    args = PagedAttentionArgs(
        *(q, k, v, page_table, lengths, q_lengths, layer, logit_scale, v_scale, sinks, starts),
        tree_mask=tree_mask,
        tree_depths=None,
        masking=masking,
        value_dim=value_dim,
    )
    on_shard = functools.partial(_attend_padded if starts is None else _attend_packed, plan)
    if given_sinks is None:
        return plan.run(args, on_shard)
    return with_finite_sinks(lambda sinks: plan.run(args.replace(sinks=sinks), on_shard), sinks)


def _attend_padded(
    plan: Plan[PagedAttentionArgs, tuple[Array, Array]], args: PagedAttentionArgs
) -> tuple[Array, Array]:
    if args.tree_mask is not None:
        tree_mask, depths = within_window(args.tree_mask, args.q_lengths, args.masking.window)
        args = args.replace(tree_mask=tree_mask, tree_depths=depths)
    return plan.run_on_one_device(args)


def _attend_packed(
    plan: Plan[PagedAttentionArgs, tuple[Array, Array]], args: PagedAttentionArgs
) -> tuple[Array, Array]:
    """Cuts each sequence's queries into chunks of one size, and attends each as a sequence of its own."""
    starts = args.starts
    assert starts is not None
    tokens, heads, _ = args.q.shape
    sequences = len(starts)
    if args.tree_mask is None:
        ratio = heads // args.k.heads
        rows = np.clip(floor_pow2(tokens * ratio // sequences), *_PACKED_ROWS)
        size = min(max(int(rows) // ratio, 1), tokens)
        chunks = PackedChunks.cut(starts, args.q_lengths, size, most_chunks(tokens, sequences, size))
    else:  # A tree is one chunk. Queries that its mask has no room for count as padding.
        size = args.tree_mask.shape[1]
        counts = jnp.minimum(args.q_lengths, size)
        args = args.replace(lengths=args.lengths - (args.q_lengths - counts))
        chunks = PackedChunks.cut(starts, counts, size, min(sequences, tokens))

    chunked = args.replace(
        q=chunks.padded(args.q),
        page_table=args.page_table[chunks.sequence],
        lengths=jnp.maximum(args.lengths[chunks.sequence] - (chunks.later if args.masking.causal else 0), 0),
        q_lengths=chunks.q_lengths,
        starts=None,
        tree_mask=None if args.tree_mask is None else args.tree_mask[chunks.sequence],
    )
    out, lse = _attend_padded(plan, chunked)

    place, live = chunks.places(tokens)
    out = jnp.where(live[:, None, None], out.at[place].get(mode="clip"), 0)
    return out, jnp.where(live[:, None], lse.at[place].get(mode="clip"), args.sinks[None])
