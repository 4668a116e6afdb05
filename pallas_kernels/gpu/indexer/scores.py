"""The indexer's scores for Hopper, as int32 ranks.

One block owns a few queries and a range of key tiles. The queries stay in shared memory and TMA streams the
keys through a ring. Keys take wgmma's M axis and (query, head) pairs its N axis, so the sum over heads stays
within a thread but for two shuffles. Two warpgroups share each key tile and take turns: one sums while the
other multiplies. Prefill is bound by the tensor cores, and decode by reading the keys.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.config import config_for, setting
from jaxops._core.pool import PageLayout
from jaxops._core.ranks import HIDDEN, rank
from jaxops._core.scaling import is_fp8
from jaxops._core.sizes import ceil_pow2, pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.common import stored_keys
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.gpu.lib.launch import launch, multiprocessors, store
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    SMEM_BYTES,
    Ref,
    block_index,
    broadcast_along,
    div,
    rem,
    swizzled,
)

BLOCK_KV = 64  # The keys of a tile, which are wgmma's M.
MOST_HEADS = 256  # wgmma's largest N.


@dataclasses.dataclass(frozen=True)
class Config:
    stages: int = setting("stages", 4, (2, 3, 4))
    waves: int = setting("waves", 8, (4, 8, 16))
    """The blocks fill the GPU up to this many times. Many waves even out their lengths."""
    least_tiles: int = 4
    least_tiles_per_query: int = 4
    """A block has this many more tiles of keys for each of its queries, to pay for fetching them."""
    chunk_queries: int = 4096
    """The queries that are scored at once, which are enough to fill a GPU several times."""


def readable(layout: PageLayout) -> PageLayout:
    """Returns a layout that TMA can tile: a page is a whole number of tiles, or a tile of pages."""
    rows = layout.page_size
    return layout.padded(
        round_up(rows, BLOCK_KV) if rows > BLOCK_KV else max(ceil_pow2(rows), 8),
        round_up(layout.head_dim, 32),
    )


@dataclasses.dataclass(frozen=True)
class ScoreTiling:
    """The tile sizes of the scoring kernel, and the page layout that it reads."""

    operands: Operands
    k: PageLayout
    heads: int
    """The number of heads, padded to wgmma's multiple of 8."""
    warpgroup_queries: int
    """The number of queries that one warpgroup scores."""
    warpgroups: int
    stages: int

    @property
    def columns(self) -> int:
        return self.warpgroup_queries * self.heads

    @property
    def block_q(self) -> int:
        return self.warpgroups * self.warpgroup_queries

    @property
    def piece(self) -> int:
        """The number of keys that one TMA copies."""
        return min(self.k.rows, BLOCK_KV)

    @property
    def smem_bytes(self) -> int:
        q = self.warpgroups * self.operands.q_terms * self.columns * self.operands.dtype.itemsize
        return (q + self.stages * BLOCK_KV * self.k.dtype.itemsize) * self.k.lanes

    @classmethod
    def choose(cls, q: Shaped, k: PageLayout, target: Target) -> "ScoreTiling | None":
        """Takes as many queries as fit, since L2 cannot feed the tensor cores if a key meets few columns."""
        operands = Operands.of(q.dtype, k.dtype, k.dtype)
        heads = round_up(q.shape[2], 8)
        if is_fp8(q.dtype) and is_fp8(k.dtype):
            operands = Operands(q.dtype, 1, 1, staged=False)
        # Keys that need converting are multiplied from registers, which leaves fewer for the products.
        max_queries = max(min((128 if operands.staged else 256) // heads, 8, q.shape[1]), 1)
        candidates = (
            cls(operands, readable(k), heads, num_queries, warpgroups, stages)
            for num_queries in range(max_queries, 0, -1)
            for warpgroups in ((2, 1) if q.shape[1] > num_queries else (1,))
            for stages in range(config_for(Config, target).stages, 1, -1)
        )
        return next((tiling for tiling in candidates if tiling.smem_bytes <= SMEM_BYTES), None)


class _Inputs(NamedTuple):
    q: Ref
    """The queries, `[terms, B, T * heads, lanes]`."""
    weights: Ref
    k: Ref
    k_scale: Ref
    page_table: Ref
    layer: Ref
    tile_ranges: Ref
    """The range of key tiles that each tile of queries sees, `[2, B, query tiles]`."""


class _Scratch(NamedTuple):
    q: Ref
    q_landed: Ref
    k: Ref
    k_landed: Ref
    turn: Ref


def index_scores(args: IndexerArgs, tiling: ScoreTiling, target: Target) -> Array:
    """Returns `[B, >= T, >= capacity]` ranks, which are defined where a query sees a key.

    The pool must have the layout `tiling.k`.
    """
    batch, num_queries, num_heads, _ = args.q.shape
    operands = tiling.operands
    padded_queries = round_up(num_queries, tiling.block_q)
    width = round_up(args.page_table.shape[1] * tiling.k.rows, BLOCK_KV)
    q = pad_to(args.q, {1: padded_queries, 2: tiling.heads, 3: tiling.k.lanes}).reshape(
        batch, -1, tiling.k.lanes
    )
    inputs = _Inputs(
        jnp.stack(operands.split_outside_kernel(q)),
        pad_to(args.weights.astype(jnp.float32), {1: padded_queries, 2: tiling.heads}).reshape(batch, -1),
        args.k.data,
        stored_keys.scales(args, width),
        args.page_table,
        args.layer[None],
        stored_keys.tile_ranges(args, tiling.block_q, BLOCK_KV),
    )
    config = config_for(Config, target)
    units = batch * padded_queries // tiling.block_q
    shortest = config.least_tiles + config.least_tiles_per_query * tiling.block_q
    splits = max(
        min(pl.cdiv(config.waves * multiprocessors(target), units), width // BLOCK_KV // shortest), 1
    )
    shared = _Scratch(
        swizzled((tiling.warpgroups, operands.q_terms, tiling.columns, tiling.k.lanes), operands.dtype),
        plgpu.Barrier(num_arrivals=operands.q_terms, num_barriers=tiling.warpgroups),
        swizzled((tiling.stages, BLOCK_KV, tiling.k.lanes), tiling.k.dtype),
        plgpu.Barrier(num_arrivals=BLOCK_KV // tiling.piece, num_barriers=tiling.stages),
        plgpu.Barrier(num_arrivals=tiling.warpgroups),
    )

    def kernel(refs: _Inputs, ranks_ref: Ref, shared: _Scratch) -> None:
        sequence, later, split = block_index(units // batch, splits)
        query_tile = units // batch - 1 - later  # The last queries see the most keys, so they start first.
        first, stop = (refs.tile_ranges[i, sequence, query_tile] for i in range(2))
        span = jnp.maximum(div(stop - first + splits - 1, splits), shortest)
        first_tile = first + split * span
        num_tiles = jnp.minimum(stop - first - split * span, span)
        query = query_tile * tiling.block_q + lax.axis_index("warpgroup") * tiling.warpgroup_queries
        out = ranks_ref.at[sequence, pl.ds(query, tiling.warpgroup_queries)]
        pl.when(num_tiles > 0)(
            _Warpgroup(tiling, num_heads, refs, shared, out, sequence, query, first_tile, num_tiles).run
        )

    ranks = launch(
        kernel,
        name="index_scores",
        target=target,
        blocks=units * splits,
        out_type=jax.ShapeDtypeStruct((batch, padded_queries, width), jnp.int32),
        scratch_types=(shared,),
        num_threads=tiling.warpgroups,
        thread_name="warpgroup",
        auto_barriers=False,
    )(inputs)
    return stored_keys.by_position(ranks, args)


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    tiling: ScoreTiling
    heads: int
    refs: _Inputs
    shared: _Scratch
    out: Ref
    sequence: Array
    query: Array
    first_tile: Array
    num_tiles: Array

    def run(self) -> None:
        tiling = self.tiling
        index = lax.axis_index("warpgroup")
        columns = pl.ds(self.query * tiling.heads, tiling.columns)
        for term in range(tiling.operands.q_terms):
            source = self.refs.q.at[term, self.sequence, columns]
            landed = self.shared.q_landed.at[index]
            plgpu.copy_gmem_to_smem(source, self.shared.q.at[index, term], landed)
        pl.loop(0, tiling.stages - 1)(self.fetch)
        weights = plgpu.load(self.refs.weights.at[self.sequence, columns], layout=PER_COLUMN, optimized=False)
        plgpu.barrier_wait(self.shared.q_landed.at[index])
        if tiling.warpgroups == 2:
            pl.when(index == 1)(self.take_turns)
        pl.loop(0, self.num_tiles)(functools.partial(self.score_tile, self.shared.q.at[index], weights))
        if tiling.warpgroups == 2:
            pl.when(index == 0)(self.take_turns)

    def take_turns(self) -> None:
        """Waits for every warp of the block. Two warpgroups meet here half a step apart."""
        plgpu.barrier_arrive(self.shared.turn)
        plgpu.barrier_wait(self.shared.turn)

    def look_up(self, step: Array) -> list[tuple[Array, Array, Array]]:
        """Returns, for each piece of a tile, a page that is safe to read, its first row, and if it exists."""
        tiling = self.tiling
        table = self.refs.page_table
        places = []
        for i in range(BLOCK_KV // tiling.piece):
            piece = (self.first_tile + step) * (BLOCK_KV // tiling.piece) + i
            per_page = tiling.k.rows // tiling.piece
            page = table[self.sequence, jnp.minimum(div(piece, per_page), table.shape[1] - 1)]
            exists = (page >= 0) & (page < self.refs.k.shape[1])
            places.append((jnp.where(exists, page, 0), rem(piece, per_page) * tiling.piece, exists))
        return places

    def fetch(self, step: Array) -> None:
        @pl.when((step < self.num_tiles) & (lax.axis_index("warpgroup") == 0))
        def _() -> None:
            size = self.tiling.piece
            slot = rem(step, self.tiling.stages)
            for i, (page, row, _) in enumerate(self.look_up(step)):
                source = self.refs.k.at[self.refs.layer[0], page, 0, pl.ds(row, size)]
                plgpu.copy_gmem_to_smem(
                    source, self.shared.k.at[slot, pl.ds(i * size, size)], self.shared.k_landed.at[slot]
                )

    def score_tile(self, q: Ref, weights: Array, step: Array) -> None:
        tiling = self.tiling
        operands = self.tiling.operands
        slot = rem(step, self.tiling.stages)
        keys = pl.ds((self.first_tile + step) * BLOCK_KV, BLOCK_KV)
        places = self.look_up(step)
        scale = None
        if self.refs.k_scale is not None:
            scale = plgpu.load(self.refs.k_scale.at[self.sequence, keys], layout=PER_ROW, optimized=False)
        plgpu.barrier_wait(self.shared.k_landed.at[slot])
        k = [self.shared.k.at[slot]]
        if operands.staged:
            k = operands.split(plgpu.load(k[0], layout=MATRIX, optimized=False), operands.kv_terms)
            plgpu.commit_smem()  # Orders these reads before the TMA that fills the slot again.

        def multiply(products: Ref) -> Array:
            for i, j in operands.products:
                plgpu.wgmma(products, k[j], q.at[i].transpose((1, 0)))
            self.take_turns()  # Now everyone is done with the tile before this one.
            self.fetch(step + tiling.stages - 1)
            return products[...]

        products = pl.run_scoped(multiply, plgpu.ACC((BLOCK_KV, tiling.columns), jnp.float32))
        present = functools.reduce(
            jnp.add, (jnp.where(x, jnp.int32(1 << i), 0) for i, (*_, x) in enumerate(places))
        )
        piece = div(plgpu.broadcasted_iota(jnp.int32, (BLOCK_KV,), 0, layout=PER_ROW), tiling.piece)
        exists = (jnp.broadcast_to(present, (BLOCK_KV,)) >> piece) & 1 == 1
        for query, scores in enumerate(self.sum_heads(products, weights)):
            store(
                self.out.at[query, keys],
                jnp.where(exists, rank(scores if scale is None else scores * scale), HIDDEN),
            )
        if tiling.warpgroups == 2:
            self.take_turns()

    def sum_heads(self, products: Array, weights: Array) -> list[Array]:
        """Returns each query's scores. Adding eight columns at a time costs a maximum and an FMA each."""
        terms = jnp.maximum(products, 0.0) * broadcast_along(weights, products.shape, 1)
        sums = []
        for first in range(0, self.tiling.columns, self.tiling.heads):
            parts = [terms[:, first + head : first + head + 8] for head in range(0, self.tiling.heads, 8)]
            if self.heads % 8:  # A head of padding gives NaN for an infinite key.
                head = plgpu.broadcasted_iota(jnp.int32, (BLOCK_KV, 8), 1, layout=MATRIX)
                parts[-1] = jnp.where(head < self.heads % 8, parts[-1], 0.0)
            sums.append(functools.reduce(jnp.add, parts).sum(axis=1))
        return sums
