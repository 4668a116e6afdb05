"""`paged_sparse_attention` on packed queries.

A query names its own keys, so nothing needs padding: the rows of the page table are laid end to end, as one
long sequence that all the queries share, and each query's indices move to its own sequence's part of it.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.sparse import PagedSparseAttentionArgs
from jaxops._core.pool import Pool
from jaxops._core.ragged import find_runs
from jaxops._core.sizes import pad_to, round_up
from jaxops._dispatch.plan import Plan

_Plan = Plan[PagedSparseAttentionArgs, tuple[Array, Array]]


def _width(pages: int, page_size: int, block_size: int) -> int:
    """The pages that one sequence takes in the long one, where each must start at a whole block."""
    return round_up(pages, block_size // math.gcd(block_size, page_size))


def check_room(table: tuple[int, ...], page_size: int, block_size: int) -> None:
    """`table` is the shape of the page table."""
    room = table[0] * _width(table[1], page_size, block_size) * page_size
    if room >= 1 << 31:
        raise ValueError(
            f"page_table has room for {room} tokens in all; "
            "with q_offsets that must be below 2**31, so split the batch"
        )


def attend_packed(
    plan: _Plan, args: PagedSparseAttentionArgs, starts: Array, counts: Array
) -> tuple[Array, Array]:
    """`args` has packed queries and indices. Sequence `b` owns `counts[b]` of them, from `starts[b]`."""
    # Packed queries cannot be divided by sequence, so nothing else is.
    pages = args.k.labels.replace("B", "b")
    attend = plan.per_shard(
        functools.partial(_attend_as_one_sequence, plan, args.value_dim, args.block_size, args.soft_cap),
        ("tH", "tH"),
        q="tH",
        k_pages=pages,
        v_pages=pages,
        layer="",
        page_table="**",
        lengths="*",
        indices="tH" if args.indices.ndim == 3 else "t",
        q_offsets="*",
        q_lengths="*",
        k_scale="H",
        v_scale="H",
        sinks="H",
        key_range="t",
        k_scales=pages,
        v_scales=pages,
    )
    out, lse = attend(
        *(args.q, args.k, args.v, args.layer, args.page_table, args.lengths, args.indices, starts, counts),
        *(args.logit_scale, args.v_scale, args.sinks, args.key_range, args.k_scales, args.v_scales),
    )
    return out, lse


def _attend_as_one_sequence(
    plan: _Plan,
    value_dim: int,
    block_size: int,
    soft_cap: float | None,
    q: Array,
    k: Pool,
    v: Pool | None,
    layer: Array,
    page_table: Array,
    lengths: Array,
    indices: Array,
    starts: Array,
    counts: Array,
    logit_scale: Array,
    v_scale: Array,
    sinks: Array,
    key_range: Array | None,
    k_scales: Pool | None,
    v_scales: Pool | None,
) -> tuple[Array, Array]:
    page_table = k.local_table(page_table)
    width = _width(page_table.shape[1], k.layout.page_size, block_size)
    page_table = pad_to(page_table, {1: width}, -1)
    capacity = width * k.layout.page_size
    sequence, _, live = find_runs(starts, counts, len(q))
    blocks = capacity // block_size
    # Blocks always have a range, which ends within their sequence.
    limit = jnp.where(live, lengths[sequence] if block_size == 1 else blocks, 0)
    limit, first = (lax.expand_dims(x, range(1, indices.ndim)) for x in (limit, sequence * blocks))
    indices = jnp.where((indices >= 0) & (indices < limit), indices + first, -1)
    table = page_table.reshape(1, -1)
    length = jnp.full(1, len(page_table) * capacity, jnp.int32)
    args = PagedSparseAttentionArgs(
        q[None],
        k,
        v,
        layer,
        table,
        length,
        indices[None],
        logit_scale,
        v_scale,
        sinks,
        value_dim,
        soft_cap=soft_cap,
        k_scales=k_scales,
        v_scales=v_scales,
    )
    if key_range is not None:
        args = args.replace(key_range=(key_range + sequence[:, None] * capacity)[None], block_size=block_size)
    out, lse = plan.run_on_one_device(args)
    return out[0], lse[0]
