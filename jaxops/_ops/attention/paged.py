"""`paged_attention`: decode and chunked prefill over a paged KV cache."""

import functools
import math
from typing import Literal, Unpack, overload

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.attention import LengthRule, PagedAttentionArgs, PagedAttentionSpec
from jaxops._core.pool import Pages
from jaxops._core.sizes import ceil_div, floor_pow2
from jaxops._dispatch import checks
from jaxops._dispatch.call import call
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.operators import PAGED_ATTENTION
from jaxops._ops.attention.sinks import with_finite_sinks
from jaxops._ops.attention.stored import Stored, as_stored
from jaxops._ops.masks import MaskKeywords
from jaxops._ops.packed import PackedChunks, most_chunks
from jaxops._ops.paged_step import Step, as_step

_Plan = Plan[PagedAttentionArgs, tuple[Array, Array]]
# A packed batch is cut into chunks of about its mean sequence's queries, within these many rows per key
# head. Fewer would reread a long prompt's keys too often; more would be mostly padding beside decodes.
_PACKED_ROWS = (64, 512)


class _Keywords(MaskKeywords, total=False):
    """The keywords of `paged_attention` that do not change the type of its result."""

    q_lengths: ArrayLike | None
    q_offsets: ArrayLike | None
    causal: bool
    tree_mask: ArrayLike | None
    scale: ArrayLike | None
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
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    q_positions: ArrayLike | None = None,
    compression: int = 1,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`softmax(scale * q @ k.T) @ v` over each sequence's pages, for decode, prefill or a mix of both.

    By default query `i` of sequence `b` stands at position `lengths[b] - q_lengths[b] + i`. Tokens on a
    missing page are not attended, and a row with nothing to attend gives 0. The cost is proportional to the
    tokens seen, not to the table's width. This is for inference: it has no derivative. Train with
    `range_attention`.

    Args:
        q: `[B, T, H, D]`, or `[tokens, H, D]` with `q_offsets`.
        k_pages: `[P, G, page_size, D]` with `H % G == 0`, or the storage of a `PagedKVCache`.
        v_pages: `[P, G, page_size, Dv]`, likewise; or the int `Dv`, if the values are the keys' first `Dv`
            channels, which are then read once. An int is static.
        page_table: `[B, max_pages]`. An id outside `[0, P)` is a missing page.
        lengths: `[B]`, the stored keys, the queries' own included.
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
        key_range: `(start, end)`, each `[B, T]` or `[tokens]`: a query sees only `start <= s < end`, besides
            the other masks.
        q_positions: `[T]`, `[B, T]` or `[tokens]`, where each query stands. A negative one sees nothing.
        compression: How many tokens a key stands for, as in `range_attention`. Static; needs `q_positions`.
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
        >>> jaxops.paged_attention(q, pages, pages, page_table=[[1, 0]], lengths=[2]).item()
        6.0
    """
    queries = checks.as_floats("q", q)
    k_pages, index = checks.as_pages("k_pages", k_pages, layer, int8=True)
    step = as_step(
        queries,
        k_pages,
        index,
        page_table,
        lengths,
        q_lengths=q_lengths,
        q_offsets=q_offsets,
        tree_mask=tree_mask,
        causal=causal,
        window=window,
        key_range=key_range,
        q_positions=q_positions,
        compression=compression,
    )
    _check_heads(queries, k_pages)
    stored = as_stored(k_pages, v_pages, k_scale, v_scale, layer)
    heads, head_dim = queries.shape[-2:]
    groups = k_pages.shape[-3]
    factors = (
        checks.as_per_head("scale", max(head_dim, 1) ** -0.5 if scale is None else scale),
        checks.as_per_head("sinks", sinks, heads, "q"),
    )
    soft_cap = attention_checks.as_soft_cap(soft_cap)
    return_lse = checks.as_flag("return_lse", return_lse)

    sequences, max_pages = step.page_table.shape
    each = queries.shape[1] if queries.ndim == 4 else ceil_div(len(queries), max(sequences, 1))
    tree_size = 0 if step.tree_mask is None else step.tree_mask.shape[1]
    spec = PagedAttentionSpec(
        queries.dtype,
        stored.keys.layout,
        None if stored.values is None else stored.values.layout,
        stored.value_dim,
        max_pages=max_pages,
        rows=(tree_size or each) * heads // groups,
        pool_heads=math.prod(k_pages.shape[:-2]),
        tree_size=tree_size,
        rule=_rule(step),
    )
    plan = choose(PAGED_ATTENTION, implementation, (queries, k_pages), spec)
    out, lse = call(_attend, plan, soft_cap, queries, stored, step, factors, differentiable=False)
    return (out, lse) if return_lse else out


def _check_heads(q: Array, k_pages: Pages) -> None:
    heads, head_dim = q.shape[-2:]
    groups = k_pages.shape[-3]
    if head_dim != k_pages.shape[-1] or head_dim == 0:
        raise ValueError(
            f"q has heads of size {head_dim} and k_pages of size {k_pages.shape[-1]}; "
            "expected one size, above 0"
        )
    if groups == 0 or heads % groups:
        raise ValueError(
            f"q has {heads} heads, which is not a multiple of the {groups} in k_pages ([P, G, page_size, D])"
        )


def _rule(step: Step) -> LengthRule | None:
    is_plain = step.masks.follows_from_lengths and step.tree_mask is None
    return LengthRule(step.masks.causal, step.masks.window) if is_plain else None


def _attend(
    plan: _Plan,
    soft_cap: float | None,
    q: Array,
    stored: Stored,
    step: Step,
    factors: tuple[Array, Array | None],
) -> tuple[Array, Array]:
    scale, given_sinks = factors
    operands = stored.operands(scale)
    k, value_dim = operands["k"], stored.value_dim
    sinks = jnp.broadcast_to(np.float32(-np.inf) if given_sinks is None else given_sinks, q.shape[-2:-1])
    if 0 in (q.size, step.page_table.size, k.data.size, value_dim):
        return jnp.zeros((*q.shape[:-1], value_dim), q.dtype), jnp.broadcast_to(sinks, q.shape[:-1])

    visible = step.visible(q, k)
    args = PagedAttentionArgs(
        q=q,
        page_table=visible.page_table,
        lengths=visible.lengths,
        q_lengths=visible.q_lengths,
        layer=visible.layer,
        sinks=sinks,
        start=visible.start,
        end=visible.end,
        starts=visible.starts,
        tree_mask=visible.tree_mask,
        rule=_rule(step),
        soft_cap=soft_cap,
        **operands,
    )
    on_shard = None if visible.starts is None else functools.partial(_attend_packed, plan)
    if given_sinks is None:
        return plan.run(args, on_shard)
    return with_finite_sinks(lambda sinks: plan.run(args.replace(sinks=sinks), on_shard), sinks)


def _attend_packed(plan: _Plan, args: PagedAttentionArgs) -> tuple[Array, Array]:
    """Cuts each sequence's queries into chunks of one size, and attends each as a sequence of its own."""
    assert args.starts is not None
    tokens, heads, _ = args.q.shape
    sequences = len(args.starts)
    if args.tree_mask is None:
        ratio = heads // args.k.heads
        rows = np.clip(floor_pow2(tokens * ratio // sequences), *_PACKED_ROWS)
        size = min(max(int(rows) // ratio, 1), tokens)
        num_chunks = most_chunks(tokens, sequences, size)
    else:  # A tree is one chunk.
        size, num_chunks = args.tree_mask.shape[1], min(sequences, tokens)
    chunks = PackedChunks.cut(args.starts, args.q_lengths, size, num_chunks)

    is_causal = args.rule is not None and args.rule.causal
    chunked = args.replace(
        q=chunks.padded(args.q),
        page_table=args.page_table[chunks.sequence],
        lengths=jnp.maximum(args.lengths[chunks.sequence] - (chunks.later if is_causal else 0), 0),
        q_lengths=chunks.q_lengths,
        start=chunks.padded_with_zeros(args.start),
        end=chunks.padded_with_zeros(args.end),
        starts=None,
        tree_mask=None if args.tree_mask is None else args.tree_mask[chunks.sequence],
    )
    out, lse = plan.run_on_one_device(chunked)

    place, live = chunks.places(tokens)
    out = jnp.where(live[:, None, None], out.at[place].get(mode="clip"), 0)
    return out, jnp.where(live[:, None], lse.at[place].get(mode="clip"), args.sinks[None])
