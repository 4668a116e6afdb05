"""Paged attention for TPU: decode, chunked prefill and mixed batches.

One grid step owns a tile of one sequence's queries and a group of key heads, and loops over the blocks of
keys that they see. Rows are (query, head in the group) pairs, so a page is read once for all the heads that
share it. While one block is multiplied the next is fetched, the first of the next step included. Decode is
bound by memory bandwidth, so each DMA brings many heads; prefill is bound by the matrix unit.

Latent values are the first lanes of the keys' block, so only the keys are fetched. Rows with their own scales
are fetched as bytes, and scaled just before they are multiplied.

In a folded page, one stored row holds several tokens. The queries are repeated once for each, in that token's
lanes, and all the repeats share one softmax.

The online softmax follows FlashAttention-2 (arXiv:2307.08691), and the page table follows PagedAttention
(arXiv:2309.06180).
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core.args.attention import (
    PagedAttentionArgs,
    PagedAttentionSpec,
    group_queries,
    ungroup_queries,
)
from jaxops._core.config import config_for, setting
from jaxops._core.fused_pool import FusedLayout
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES, PageLayout, copy_drawback
from jaxops._core.scaled_rows import ScaledLayout
from jaxops._core.sizes import largest_divisor, pad_to, round_up
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.softmax import FLOOR
from jaxops.pallas_kernels.tpu.attention.masks import MOST_TREE_ROWS, LengthMask, RangeMask, range_operands
from jaxops.pallas_kernels.tpu.attention.pages import Fetcher, PageBlocking, StepWork, select_work
from jaxops.pallas_kernels.tpu.lib.launch import HBM, Ref, launch, refusal
from jaxops.pallas_kernels.tpu.lib.scaled_rows import real_lanes, real_values, scaling_support
from jaxops.pallas_kernels.tpu.lib.softmax import Softmax, across
from jaxops.pallas_kernels.tpu.lib.tiles import div, rem, rows_within_a_page, widen

_MOST_PAGES = 1 << 15  # Four rows of the page table are in scalar memory at once.
_NEVER = 1 << 30  # A position that no query sees.


@dataclasses.dataclass(frozen=True)
class Config:
    block_rows: int = 512
    """The most rows in one tile, counted as queries times heads."""
    elements: int = setting(1 << 19, (1 << 18, 1 << 19, 1 << 20))
    """The elements in a block of keys. With the values that is 2 MiB in bfloat16, to amortise a loop trip."""


def _readable(k: PageLayout, v: PageLayout | None, value_dim: int) -> tuple[PageLayout, PageLayout]:
    """Latent values are the keys' first whole tiles of lanes, or all of a folded row."""
    if v is None:
        k = k.tiled_for_tpu()
        return k, k if k.fold > 1 else k.padded(k.rows, round_up(value_dim, TPU_LANES))
    tiled = k.tiled_for_tpu(), v.tiled_for_tpu()
    if (tiled[0].fold, tiled[0].rows) == (tiled[1].fold, tiled[1].rows):
        return tiled
    return k.for_tpu(may_fold=False), v.for_tpu(may_fold=False)


def _drawback(spec: PagedAttentionSpec) -> str | None:
    if spec.v is None or spec.rule is None:
        form = "an int for v_pages" if spec.v is None else "key_range or q_positions"
        form = "a tree_mask" if spec.has_tree else form
        return f"with {form} the kernel has not been through the TPU compiler; name it to run it"
    k_need, v_need = _readable(spec.k, spec.v, spec.value_dim)
    return copy_drawback(spec.k, k_need) or copy_drawback(spec.v, v_need)


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    if isinstance(spec.k, FusedLayout):
        return Support(
            "the kernel does not read the servers' pool, for which they have a TPU kernel of their own"
        )
    if spec.tree_size > MOST_TREE_ROWS:
        return Support(f"tree_mask has {spec.tree_size} rows; at most {MOST_TREE_ROWS} fit in vector memory")
    if spec.max_pages > _MOST_PAGES:
        return Support(f"page_table has {spec.max_pages} columns; at most {_MOST_PAGES} fit in scalar memory")
    if max(spec.k.head_dim, spec.value_dim) > 1024:
        return Support("heads larger than 1024 do not fit in vector memory")
    if spec.k.page_size % TPU_SUBLANES and spec.k.page_size > 2048:
        return Support(
            f"a page of {spec.k.page_size} tokens is not whole tiles, and too large to fetch whole"
        )
    scaling = scaling_support(spec.layouts)
    refused = scaling.refusal or refusal(target, spec.q_dtype, *(x.dtype for x in spec.layouts))
    return Support(refused, scaling.drawback or _drawback(spec))


def _choose_blocking(args: PagedAttentionArgs, config: Config) -> PageBlocking:
    k, v = _readable(args.k.layout, None if args.v is None else args.v.layout, args.value_dim)
    _, num_queries, num_heads, _ = args.q.shape
    ratio = num_heads // args.k.heads
    lanes = max(k.lanes, v.lanes)
    block_q = pl.cdiv(num_queries, pl.cdiv(num_queries, max(config.block_rows // k.fold // ratio, 1)))
    block_heads = largest_divisor(args.k.heads, min(config.block_rows // (k.fold * block_q * ratio), 8))
    most_rows = 512 if block_q * ratio > 64 else 2048
    kv_rows = int(np.clip(config.elements // (block_heads * lanes), 128, most_rows))
    piece = rows_within_a_page(k, kv_rows) if k.rows * k.fold == k.page_size else k.rows
    pieces = min(max(kv_rows // piece, 1), 16, args.page_table.shape[1] * k.rows // piece)
    return PageBlocking(k, v, block_heads, piece, pieces, block_q)


class _Refs(NamedTuple):
    first_bounds: Ref
    """The lengths for a `LengthMask`, or the tiles' starts for a `RangeMask`."""
    second_bounds: Ref
    """The queries' lengths, or the tiles' ends."""
    layer: Ref
    logit_scale: Ref
    v_scale: Ref
    table: Ref
    next_table: Ref
    row_query: Ref
    """Each row's query within its tile, `[rows, 1]`."""
    columns: Ref
    """Each stored row's piece, and its first token's position in its block, as `[2, stored rows]`."""
    sinks: Ref
    q: Ref
    planes: Ref | None
    """What a `RangeMask` knows of this tile's rows."""
    k: Ref
    v: Ref | None
    """None, like its buffer, if the values are latent."""
    out: Ref
    lse: Ref
    k_buffer: Ref
    v_buffer: Ref | None
    dma: Ref
    pipeline: Ref
    """This holds the slot of the next block to multiply, and whether that block is on its way."""
    running_max: Ref
    denominator: Ref
    accumulator: Ref


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    blocking = _choose_blocking(args, config_for(Config, target))
    batch, num_queries, num_heads, head_dim = args.q.shape
    num_groups = args.k.heads
    k = blocking.k
    v = blocking.v
    k_lanes, v_lanes = real_lanes(k), real_lanes(v)
    ratio = num_heads // num_groups
    num_q_tiles = pl.cdiv(num_queries, blocking.block_q)
    num_rows = round_up(blocking.block_q * ratio, TPU_SUBLANES)
    head_groups = num_groups // blocking.heads

    q = pad_to(args.q, {1: num_q_tiles * blocking.block_q}).reshape(
        batch * num_q_tiles, -1, num_heads, head_dim
    )
    q = pad_to(group_queries(q, num_groups), {2: num_rows, 3: k_lanes})
    q = jnp.concatenate([jnp.roll(q, phase * head_dim, 3) for phase in range(k.fold)], 2)
    sinks = pad_to(jnp.tile(args.sinks.reshape(num_groups, ratio), (1, blocking.block_q)), {1: num_rows})
    row_query = np.where(np.arange(num_rows) < blocking.block_q * ratio, np.arange(num_rows) // ratio, _NEVER)
    piece, row = np.divmod(np.arange(blocking.pieces * blocking.piece), blocking.piece)
    columns = [
        piece,
        np.where(row * k.fold < k.page_size, piece * blocking.piece_tokens + row * k.fold, _NEVER),
    ]

    def table_row(ahead: int) -> pl.BlockSpec:
        def index(step: Array, *_: Ref) -> tuple[Array | int, ...]:
            return jnp.minimum(div(step + ahead, num_q_tiles * head_groups), batch - 1), 0, 0

        return pl.BlockSpec((None, 1, args.page_table.shape[1]), index, memory_space=pltpu.SMEM)

    def tile(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, blocking.heads, *shape), lambda s, *_: (div(s, head_groups), rem(s, head_groups), 0, 0)
        )

    def per_head(lanes: int) -> pl.MemoryRef:
        return pltpu.VMEM((blocking.heads, num_rows, lanes), jnp.float32)

    def double_buffer(x: PageLayout) -> pl.MemoryRef:
        return pltpu.VMEM((2, blocking.pieces, blocking.heads, blocking.piece, x.lanes), x.stored_dtype)

    bounds, planes, planes_spec = [args.lengths, args.q_lengths], None, None
    if args.rule is None:
        *bounds, planes = range_operands(args, blocking.block_q, num_rows)
        planes_spec = pl.BlockSpec((None, *planes.shape[1:]), lambda s, *_: (div(s, head_groups), 0, 0, 0))

    def kernel(*given: Ref) -> None:
        refs = _Refs(*given)
        mask: LengthMask | RangeMask
        if args.rule is None:
            assert refs.planes is not None
            mask = RangeMask(
                refs.first_bounds, refs.second_bounds, refs.planes, blocking.block_q, head_groups
            )
        else:
            lengths = (refs.first_bounds, refs.second_bounds)
            mask = LengthMask(args.rule, *lengths, refs.row_query, blocking.block_q, num_q_tiles, head_groups)
        _kernel(refs, blocking, mask, args.soft_cap, head_groups)

    out, lse = launch(
        kernel,
        name="paged_attention",
        target=target,
        out_shape=(
            jax.ShapeDtypeStruct((batch * num_q_tiles, num_groups, num_rows, v_lanes), q.dtype),
            jax.ShapeDtypeStruct(
                (batch * num_q_tiles, num_groups, 1, round_up(num_rows, TPU_LANES)), jnp.float32
            ),
        ),
        num_scalar_prefetch=5,
        grid=(batch * num_q_tiles * head_groups,),
        in_specs=[
            table_row(0),
            table_row(1),
            pl.BlockSpec((num_rows, 1), lambda *_: (0, 0)),
            pl.BlockSpec((2, len(piece)), lambda *_: (0, 0)),
            pl.BlockSpec((blocking.heads, num_rows, 1), lambda step, *_: (rem(step, head_groups), 0, 0)),
            tile(k.fold * num_rows, k_lanes),
            planes_spec,
            HBM,
            None if args.v is None else HBM,
        ],
        out_specs=[tile(num_rows, v_lanes), tile(1, round_up(num_rows, TPU_LANES))],
        scratch_shapes=[
            double_buffer(k),
            None if args.v is None else double_buffer(v),
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SMEM((2,), jnp.int32),
            *map(per_head, (TPU_LANES, TPU_LANES, v_lanes)),
        ],
    )(
        *(*bounds, args.layer[None], args.logit_scale, args.v_scale),
        *[args.page_table[:, None]] * 2,
        *(np.array(row_query[:, None], np.int32), np.array(columns, np.int32), sinks[..., None], q),
        *(planes, args.k.converted(k).data, None if args.v is None else args.v.converted(v).data),
    )
    out, lse = (
        ungroup_queries(x, blocking.block_q, num_heads) for x in (out[..., : args.value_dim], lse[:, :, 0])
    )
    out = out.reshape(batch, -1, num_heads, args.value_dim)[:, :num_queries]
    return out, lse.reshape(batch, -1, num_heads)[:, :num_queries]


def _kernel(
    refs: _Refs,
    blocking: PageBlocking,
    mask: LengthMask | RangeMask,
    soft_cap: float | None,
    head_groups: int,
) -> None:
    step, steps = pl.program_id(0), pl.num_programs(0)
    pools, buffers = jax.tree.leaves((refs.k, refs.v)), jax.tree.leaves((refs.k_buffer, refs.v_buffer))
    fetcher = Fetcher(blocking, refs.layer[0], refs.table, refs.next_table, pools, buffers, refs.dma)

    def work_of(step: Array) -> StepWork:
        safe = jnp.minimum(step, steps - 1)
        start, end, live = mask.of_tile(safe)
        end = jnp.where((step < steps) & (live > 0) & (end > start), end, 0)
        return StepWork(rem(safe, head_groups) * blocking.heads, jnp.minimum(start, end), end)

    work, next_work = work_of(step), work_of(step + 1)
    first, stop = div(work.start, blocking.tokens), div(work.end + blocking.tokens - 1, blocking.tokens)

    @pl.when(step == 0)
    def _() -> None:
        refs.pipeline[0] = refs.pipeline[1] = jnp.int32(0)

    first_slot = refs.pipeline[0]
    pl.when(refs.pipeline[1] == 0)(lambda: fetcher.start_first(work, first, first_slot))
    next_slot = (first_slot + stop - first) & 1
    is_prefetched = jnp.int32(stop > first)
    refs.pipeline[0] = next_slot
    refs.pipeline[1] = is_prefetched

    # A sink is a logit with no value, so it is the softmax's initial state.
    sinks = jnp.broadcast_to(refs.sinks[...], refs.running_max.shape)
    refs.running_max[...] = jnp.maximum(sinks, FLOOR)
    refs.denominator[...] = jnp.exp(sinks - refs.running_max[...])
    refs.accumulator[...] = jnp.zeros_like(refs.accumulator)
    rows = mask.of_rows(step)

    @pl.loop(first, stop)
    def _(block: Array) -> None:
        slot = (first_slot + block - first) & 1
        last = block + 1 == stop
        ahead = jnp.where(last, div(next_work.start, blocking.tokens), block + 1)
        fetcher.start_next(select_work(last, next_work, work), ahead, 1 - slot, last)
        fetched = fetcher.finish(work, block, slot)
        has_landed = (fetched >> refs.columns[:1]) & 1 == 1
        position = jnp.where(has_landed, block * blocking.tokens + refs.columns[1:], _NEVER)
        _attend_block(
            refs, blocking, soft_cap, work.first_head, slot, mask.visible(rows, position, blocking.k.fold)
        )

    is_live = refs.row_query[...] < rows.live
    for head in range(blocking.heads):
        _write_head(refs, blocking.v, head, refs.v_scale[work.first_head + head], is_live)


def _attend_block(
    refs: _Refs,
    blocking: PageBlocking,
    soft_cap: float | None,
    first_head: Array,
    slot: Array,
    masks: list[Array],
) -> None:
    """Does one step of the online softmax for each head. There is a mask for each token of a stored row."""
    num_rows = refs.running_max.shape[1]
    fold = blocking.k.fold
    narrow = refs.q.dtype == jnp.bfloat16 and jnp.float32 not in (blocking.k.dtype, blocking.v.dtype)
    dtype, precision = (jnp.bfloat16, lax.Precision.DEFAULT) if narrow else (jnp.float32, None)
    multiply = functools.partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    def read(buffer: Ref, layout: PageLayout, head: int) -> Array:
        if isinstance(layout, ScaledLayout):
            rows = widen(buffer[slot, :, head]).reshape(-1, buffer.shape[-1])
            return real_values(rows, layout).astype(dtype)
        return buffer[slot, :, head].astype(dtype).reshape(-1, buffer.shape[-1])

    for head in range(blocking.heads):
        q = refs.q[head].astype(dtype)
        keys = read(refs.k_buffer, blocking.k, head)
        products = multiply(q, keys, (((1,), (1,)), ((), ())))
        logits = scaled_logits(products, refs.logit_scale[first_head + head], soft_cap)
        phases = [
            jnp.where(mask, logits[i * num_rows : (i + 1) * num_rows], -jnp.inf)
            for i, mask in enumerate(masks)
        ]

        softmax = Softmax(refs.running_max, refs.denominator, at=head)
        update = softmax.add(*phases)
        refs.running_max[head] = update.running_max
        refs.denominator[head] = softmax.denominator_after(update)

        all_weights = jnp.concatenate(update.weights).astype(dtype)
        values = (
            keys[:, : blocking.v.lanes] if refs.v_buffer is None else read(refs.v_buffer, blocking.v, head)
        )
        products = multiply(all_weights, values, (((1,), (0,)), ((), ())))
        added = products[:num_rows]
        for phase in range(1, fold):  # Each repeat of the rows keeps its own token's lanes.
            is_own = lax.broadcasted_iota(jnp.int32, added.shape, 1) >= phase * blocking.v.head_dim
            added = jnp.where(is_own, products[phase * num_rows : (phase + 1) * num_rows], added)
        refs.accumulator[head] = refs.accumulator[head] * across(update.rescale, added.shape[1]) + added


def _write_head(refs: _Refs, v: PageLayout, head: int, v_scale: Array, is_live: Array) -> None:
    accumulator = refs.accumulator[head]
    denominator = refs.denominator[head]
    accumulator = sum(
        (pltpu.roll(accumulator, phase * v.head_dim, 1) for phase in range(1, v.fold)), accumulator
    )
    out = accumulator * across(jnp.where(denominator == 0, 0.0, v_scale / denominator), real_lanes(v))
    refs.out[head] = jnp.where(is_live, out, 0.0).astype(refs.out.dtype)
    lse = jnp.where(is_live, refs.running_max[head] + jnp.log(denominator), refs.sinks[head])
    if spare := refs.lse.shape[-1] - len(lse):
        lse = jnp.concatenate([lse, jnp.zeros((spare, TPU_LANES), jnp.float32)])
    refs.lse[head] = lse.T[:1]
