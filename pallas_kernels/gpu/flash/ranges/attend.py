"""Chooses a forward loop and a grid for queries that each see a range of pages, and launches them.

A block owns up to 128 rows of one key head, so a page is read once for all the heads that share it. Decode is
bound by memory bandwidth: its keys are split evenly over one wave of blocks, and the parts are merged.
Prefill is bound by the tensor cores, and takes no split once it fills the GPU. So is latent decode with 128
heads.

Tiles start at multiples of their size, and one that a row does not see leaves its sums as they are. So with
no split, and without `portable_decode`, a row's bits do not depend on the others.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.config import config_for
from jaxops._core.fused_pool import FusedLayout, FusedPool
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash import hopper_gather, hopper_tma, portable
from jaxops.pallas_kernels.gpu.flash.geometry import TILE, WIDEST, Stored, TileGeometry, paged_operands
from jaxops.pallas_kernels.gpu.flash.hopper_gather import GatherForward
from jaxops.pallas_kernels.gpu.flash.hopper_latent import LatentForward
from jaxops.pallas_kernels.gpu.flash.hopper_tma import TmaForward
from jaxops.pallas_kernels.gpu.flash.portable import PortableForward
from jaxops.pallas_kernels.gpu.flash.portable_decode import DecodeForward
from jaxops.pallas_kernels.gpu.flash.ranges import block, tree
from jaxops.pallas_kernels.gpu.flash.ranges.block import BlockWork, Inputs
from jaxops.pallas_kernels.gpu.flash.ranges.fused import FusedPages, FusedTokens
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Config, Grid, readable, tiled_rows
from jaxops.pallas_kernels.gpu.flash.ranges.merge_splits import Outputs, Results, counters, merge_splits
from jaxops.pallas_kernels.gpu.flash.ranges.rows import RangeRows, RowsByWarp
from jaxops.pallas_kernels.gpu.flash.ranges.splits import Item, Share, split_keys
from jaxops.pallas_kernels.gpu.flash.tma_plan import WIDEST_COPY
from jaxops.pallas_kernels.gpu.lib.card import BUFFER_GRAIN, card_for
from jaxops.pallas_kernels.gpu.lib.cluster import Cluster
from jaxops.pallas_kernels.gpu.lib.launch import (
    CLUSTER_AXIS,
    RefUnion,
    cluster_for,
    launch,
    launch_in_place,
    warps_for,
)
from jaxops.pallas_kernels.gpu.lib.pages import Paging
from jaxops.pallas_kernels.gpu.lib.scaled_table import are_scaled, pools_among, table_of
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, barriers, move_support, shared

_Forward = PortableForward | GatherForward | TmaForward
_Scratch = portable.Scratch | hopper_gather.Scratch | hopper_tma.Scratch


class Shapes(NamedTuple):
    """What decides a call's loop."""

    q_dtype: jnp.dtype
    layouts: tuple[PageLayout, ...]
    """Those of the keys, and of the values unless they are latent."""
    value_dim: int
    has_tree: bool = False

    @property
    def fused(self) -> tuple[FusedLayout, ...]:
        return tuple(x for x in self.layouts if isinstance(x, FusedLayout))

    @property
    def is_latent(self) -> bool:
        return len(self.layouts) == 1

    def gathers_rows(self, target: Target) -> bool:
        """Whether each key has an address of its own. Otherwise TMA copies whole pages."""
        has_odd_pages = any(x.page_size != tiled_rows(x.page_size) for x in self.fused)
        return card_for(target).portable or self.is_latent or has_odd_pages or are_scaled(self.layouts)


class PagedKeys(NamedTuple):
    pools: list[Pool]
    """The keys, and the values unless they are latent."""
    page_table: Array
    layer: Array
    logit_scale: Array
    """`[G]`, like `v_scale`."""
    v_scale: Array
    scales: tuple[Pool | None, Pool | None] = (None, None)
    """Those of each token of the keys and of the values, if they lie beside `pools`."""


def refusal(shapes: Shapes, pool_heads: int, target: Target) -> str | None:
    """`pool_heads` counts the pool's heads in all its pages and layers."""
    for layout in shapes.layouts:
        if refused := move_support(target, layout.dtype).refusal:
            return refused
    card, k = card_for(target), shapes.layouts[0]
    widest = 2 * WIDEST if shapes.is_latent else WIDEST
    if shapes.value_dim > widest:
        return f"values of size {shapes.value_dim} do not fit in registers; the limit is {widest}"
    gathers_rows = shapes.gathers_rows(target)
    # Mosaic cannot convert them once TMA has swizzled them.
    if k.dtype == jnp.float32 and k.head_dim > WIDEST_COPY and not gathers_rows:
        return f"float32 keys of size {k.head_dim} are too wide; the limit is {WIDEST_COPY}"
    if _choose_forward(shapes, TILE, target) is None:
        return card.no_room(f"tiles of {k.dtype} keys of size {k.head_dim}")
    if any(x.spare_heads for x in shapes.fused):  # They are at most as many as the others.
        pool_heads *= 2
    if gathers_rows and pool_heads * readable(k).rows >= 1 << 31:
        return "the pool has too many tokens, counting each head and layer, for 32-bit row numbers"
    return None


def _choose_forward(shapes: Shapes, num_rows: int, target: Target) -> _Forward | None:
    """`num_rows` read each key head."""
    config = config_for(Config, target)
    is_portable, is_latent = card_for(target).portable, shapes.is_latent
    multiple = TILE if shapes.gathers_rows(target) else 32
    stored = tuple(Stored(round_up(x.head_dim, multiple), x.dtype) for x in shapes.layouts)
    operands = paged_operands(
        target, shapes.q_dtype, stored, may_share_queries=is_latent, scaled=are_scaled(shapes.layouts)
    )
    geometry = TileGeometry(operands, stored, round_up(shapes.value_dim, multiple))
    if is_latent and is_portable:  # The other buffer is that of `Share.find`'s sums.
        return PortableForward.choose(geometry, other_bytes=BUFFER_GRAIN)
    if shapes.gathers_rows(target) and not is_portable:
        return GatherForward.choose(geometry, most_blocks=1)
    tallest = (
        config.keys if geometry.value_lanes <= 128 else 64
    )  # A wider output takes the logits' registers.
    if is_portable:  # Its tiles are half as tall as Hopper's, since the keys pass through registers too.
        return PortableForward.choose(geometry, tallest=tallest // 2, stages=config.stages)
    tallest = min(tallest, 64) if shapes.has_tree else tallest  # A tree's mask takes registers too.
    if not target.batch_invariant:
        return TmaForward.choose(geometry, num_rows, tallest, config.stages, bool(config.overlap))
    # A second consumer's queries can leave room only for shorter tiles, which decode must then take too.
    forward = TmaForward.choose(geometry, 2 * TILE, tallest, config.stages, bool(config.overlap))
    return dataclasses.replace(forward, consumers=1) if forward and num_rows <= TILE else forward


def attend(
    q: Array,
    keys: PagedKeys,
    start: Array,
    end: Array,
    target: Target,
    *,
    sinks: Array,
    value_dim: int,
    soft_cap: float | None,
    drafts: tree.Tree | None = None,
    may_split: bool = True,
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp of `[B, T, H, D]` queries, which see the keys `[start, end)`."""
    batch, num_queries, num_heads, _ = q.shape
    pools = [pool.converted(readable(pool.layout)) for pool in keys.pools]
    k = pools[0]
    ratio = num_heads // k.heads
    shapes = Shapes(q.dtype, tuple(pool.layout for pool in pools), value_dim, drafts is not None)
    forward = _choose_forward(shapes, num_queries * ratio, target)
    assert forward is not None
    if isinstance(forward, PortableForward) and drafts is None and not target.batch_invariant:
        forward = DecodeForward.instead_of(forward, num_queries * ratio, warps_for(target))
    consumers = forward.consumers if isinstance(forward, TmaForward) else 1
    by_token = bool(shapes.fused) and not isinstance(forward, TmaForward)
    grid = Grid(
        geometry=forward.geometry,
        warps=warps_for(target),
        paging=Paging(forward.block_kv, forward.block_kv if by_token else k.layout.rows, k.pages),
        page_size=forward.block_kv if by_token else k.layout.page_size,
        sequences=batch,
        queries=num_queries,
        heads=k.heads,
        ratio=ratio,
        tile_rows=consumers * min(round_up(num_queries * ratio, 8), TILE),
        soft_cap=soft_cap,
        has_tree=drafts is not None,
        fused=shapes.fused,
    )
    forward, grid = _in_clusters(forward, grid, shapes, target)
    if may_split and not target.batch_invariant:
        grid = split_keys(grid, forward.resident_blocks, keys.page_table.shape[1] * k.layout.rows, target)

    masks = block.bounds(grid, start, end, None if drafts is None else drafts.step_starts)
    if drafts is not None:
        masks |= tree.small_arrays(grid, drafts)
    small = dict(logit_scale=keys.logit_scale, v_scale=keys.v_scale, sinks=sinks, **masks)
    if grid.merges_in_last_block:
        # The fusion that makes the small arrays also gives the counters their zero. The kernel uses those up,
        # so no other layer can share that fusion, and the layer's number may as well come with it.
        small = counters(grid) | small | {"layer": keys.layer}
    rows = pad_to(q, {-1: round_up(k.layout.head_dim, 32)}).reshape(grid.table_rows, -1)
    inputs = Inputs(
        q=jnp.stack(grid.geometry.operands.split_outside_kernel(rows)),
        pools=[_as_operand(*pair, forward) for pair in zip(pools, keys.scales, strict=False)],
        page_table=keys.page_table,
        layer=None if "layer" in small else keys.layer[None],
        small=SmallArrays.of(**small),
    )
    shapes_of_whole = Results.shapes(grid.table_rows, round_up(value_dim, 32), q.dtype)
    outputs = _launch(forward, grid, inputs, Outputs.shapes(grid, shapes_of_whole), target)
    out, lse = outputs.whole or merge_splits(grid, outputs, shapes_of_whole, target)
    return out[...].reshape(*q.shape[:3], -1)[..., :value_dim], lse[...].reshape(q.shape[:3])


def _in_clusters(forward: _Forward, grid: Grid, shapes: Shapes, target: Target) -> tuple[_Forward, Grid]:
    """Has neighbouring units fetch together, if the setting asks for it and TMA can copy their pages."""
    size = config_for(Config, target).cluster
    # Each block copies whole swizzles of 8 rows from each piece.
    if size == 1 or grid.row_tiles == 1 or grid.paging.piece < 8 * size:
        return forward, grid
    keys, geometry = shapes.layouts[0], grid.geometry
    is_as_stored = (keys.dtype, keys.lanes) == (geometry.operands.dtype, geometry.lanes) and not grid.fused
    if isinstance(forward, GatherForward) and shapes.is_latent and is_as_stored:
        forward = LatentForward.instead_of(forward, grid.paging.pieces)
    elif not isinstance(forward, TmaForward):
        return forward, grid
    return forward, dataclasses.replace(grid, team=size, cluster=size)


def _as_operand(pool: Pool, scales: Pool | None, forward: _Forward) -> Ref:
    if not isinstance(forward, TmaForward):
        return table_of(pool, scales)
    return lax.collapse(pool.data, 2) if isinstance(pool, FusedPool) else pool.data


def _launch(forward: _Forward, grid: Grid, inputs: Inputs, shapes: Outputs, target: Target) -> Outputs:
    is_latent = len(inputs.pools) == 1
    scratch = forward.scratch(grid.paging.pieces) if isinstance(forward, TmaForward) else forward.scratch()
    sums: Ref | None = shared((forward.warpgroups, 4), jnp.int32)
    if isinstance(scratch, portable.Scratch) and not is_latent:
        # In a buffer of their own, the 16 bytes of sums would cost heads of 128 their second block.
        scratch, sums = scratch._replace(q=cast(Ref, RefUnion(scratch.q, sums))), None

    fused_work = FusedPages if isinstance(forward, TmaForward) else FusedTokens
    work_type = fused_work if grid.fused else BlockWork
    rows_type = RowsByWarp if isinstance(forward, DecodeForward) else RangeRows
    name = "gathered_attention" if isinstance(forward, GatherForward) else "paged_attention"
    threads, together = grid.geometry.operands.threads, cluster_for(target, grid.cluster)

    def run_block(
        number: Array,
        refs: Inputs,
        outputs: Outputs,
        scratch: _Scratch,
        sums: Ref | None,
        item_done: Ref,
        cluster: Cluster,
    ) -> None:
        share, scratch = _find_share(grid, refs, scratch, sums, number)

        def for_each(consumer: Index, attend: Callable[[RangeRows], None]) -> None:
            def take(item: Item) -> None:
                work = work_type.find(grid, refs, item, cluster)
                attend(rows_type.of(work, outputs, consumer))
                if grid.split:  # The next item starts the loop afresh, in the same shared memory.
                    work.meet(item_done, forward.warpgroups)

            share.for_items(take)

        if isinstance(forward, TmaForward):
            forward.run(for_each, cast(hopper_tma.Scratch, scratch))
        elif isinstance(forward, GatherForward):
            repeating = dataclasses.replace(forward, repeats=grid.split is not None)
            repeating.run_each(functools.partial(for_each, 0), cast(hopper_gather.Scratch, scratch))
        else:
            for_each(0, functools.partial(forward.run, scratch=cast(portable.Scratch, scratch)))

    options: dict[str, Any] = dict(
        name="latent_attention" if is_latent else name,
        target=target,
        scratch_types=(scratch, sums, barriers(arrivals=forward.warpgroups), Cluster.scratch(together)),
        cluster=together,
        pools=pools_among(inputs.pools),
        resident_blocks=_certain_blocks(forward),
        num_threads=forward.warpgroups,
        thread_name="warpgroup",
        approx_math=grid.geometry.operands.q_terms == 1,
        # The TMA producer writes shared memory with plain stores, around which Mosaic has its warps meet.
        auto_barriers=isinstance(forward, TmaForward),
    )
    if not grid.merges_in_last_block:

        def kernel(*refs: Any) -> None:
            member = lax.axis_index(CLUSTER_AXIS) if together > 1 else 0
            run_block(lax.axis_index("block") * together + member, *refs)

        return launch(kernel, blocks=grid.blocks, out_type=(shapes,), **options)(inputs)[0]

    # The kernel counts in its small arrays, so XLA must know that it writes them.
    def counting_kernel(others: tuple[Any, ...], small: SmallArrays, *refs: Any) -> None:
        given = Inputs._make([*others, small])
        threads.for_own_items(grid.blocks, lambda number: run_block(number, given, *refs))

    in_place = launch_in_place(
        counting_kernel, blocks=threads.blocks_for(grid.blocks), out_type=[shapes], **options
    )
    return in_place(inputs[:-1], inputs.small)[1][0]


def _certain_blocks(forward: _Forward) -> int | None:
    """Narrow gathered heads are planned for one block on an SM, but some masks leave registers for two."""
    if isinstance(forward, GatherForward) and dataclasses.replace(forward, most_blocks=2).resident_blocks > 1:
        return None
    return forward.resident_blocks


def _find_share(
    grid: Grid, refs: Inputs, scratch: _Scratch, sums: Ref | None, number: Array
) -> tuple[Share, _Scratch]:
    """Without `sums`, those lie over the portable loop's queries. Returns that loop's own scratch too."""
    if sums is not None:
        return Share.find(grid, refs.small, number, sums.at[lax.axis_index("warpgroup")]), scratch
    assert isinstance(scratch, portable.Scratch)
    q, over_queries = cast(tuple[Ref, Ref], scratch.q)
    share = Share.find(grid, refs.small, number, over_queries.at[0])
    if grid.split and grid.teams > 1:
        grid.geometry.operands.threads.sync()  # Every warp has read the sums, over which the queries land.
    return share, scratch._replace(q=q)
