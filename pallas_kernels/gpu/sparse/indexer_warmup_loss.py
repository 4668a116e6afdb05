"""The warm-up loss on a GPU: the dense steps of `jaxops._core.warmup`, as streams of tiles' products.

A block keeps tiles of queries or keys in shared memory and streams the other's past them: keys for a head's
log-sum-exp and for its `u`, and heads for a tile of summed terms and for a tile of `dk`. So no result needs
atomics. Tiles that no query sees are skipped. On Hopper two warpgroups share the stream where their tiles
fit, so that a streamed byte meets up to 256 rows. With fewer, L2 bounds it.

The loss is that of the dense warm-up stage of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core import warmup
from jaxops._core.args.losses import WarmupArgs, WarmupGradArgs, WarmupSpec
from jaxops._core.config import config_for, setting
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Support, Target
from jaxops._core.warmup import Pairs, Term
from jaxops.pallas_kernels.common.softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu.lib.card import card_for, card_refusal
from jaxops.pallas_kernels.gpu.lib.launch import load, store
from jaxops.pallas_kernels.gpu.lib.operands import terms_of
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax, in_base_2
from jaxops.pallas_kernels.gpu.lib.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    Ref,
    block_index,
    broadcast_along,
    div,
    zeros,
)
from jaxops.pallas_kernels.gpu.sparse.tile_stream import TILE, StreamShape, TileStream, fits, run_streams

_MOST_KEYS = 1 << 25
_SQUARE = (TILE, TILE)


@dataclasses.dataclass(frozen=True)
class Config:
    chunk_pairs: int = warmup.CHUNK_PAIRS
    block_kv: int = 128
    """The keys in a tile of the forward steps. With 64, wgmma takes all of shared memory's bandwidth."""
    warpgroups: int = setting(2, (1, 2))
    waves: int = 4
    """The queries of `dk` are split until there are this many blocks for each SM."""


def support(spec: WarmupSpec, target: Target) -> Support:
    if refusal := card_refusal(target):
        return Support(refusal)
    if spec.index_q.shape[3] > 256:
        return Support(
            f"indexer heads of size {spec.index_q.shape[3]} do not fit in registers; the limit is 256"
        )
    if spec.k.shape[1] > _MOST_KEYS:
        return Support(
            f"{spec.k.shape[1]} keys are too many for a tile's 32-bit offsets; the limit is {_MOST_KEYS}"
        )
    for queries, keys in ((spec.index_q, spec.index_k), (spec.q, spec.k)):
        if not fits(target, queries, keys):
            return Support(card_for(target).no_room(f"tiles of {keys.dtype} keys of size {keys.shape[-1]}"))
    return Support()


def indexer_warmup_loss(args: WarmupArgs, target: Target) -> tuple[Array, Array]:
    return warmup.loss(Steps(target), args)


def indexer_warmup_loss_grad(args: WarmupGradArgs, target: Target) -> tuple[Array, Array, Array]:
    return warmup.gradient(Steps(target), args)


def _tile(index: Array) -> pl.Slice:
    return pl.ds(index * TILE, TILE)


def _logits(pairs: Pairs, z: Array, scale: Array) -> Array:
    """In base 2, like `scale`."""
    return scaled_logits(z, scale, in_base_2(pairs.soft_cap))


def _whole_tiles(x: Array, *axes: int) -> Array:
    return pad_to(x, {axis: round_up(x.shape[axis], TILE) for axis in axes})


@dataclasses.dataclass
class Steps:
    """The GPU's kernels for the steps that `warmup.loss` and `warmup.gradient` are made of."""

    target: Target
    rounds_factors = True

    def chunks(self, args: WarmupArgs) -> tuple[int, int]:
        return warmup.accelerator_chunks(args, config_for(Config, self.target).chunk_pairs)

    def log_sum_exp(self, pairs: Pairs) -> Array:
        stream_shape = self._choose(pairs, self._widest(pairs), heads=2)
        width = stream_shape.keys

        def kernel(stream: TileStream, ranges: Ref, common: Ref, lse_ref: Ref) -> None:
            sequence, heads, later = block_index(stream.head_blocks, stream.query_tiles)
            tile = stream.query_tiles - 1 - later  # The last queries see the most keys, so they start first.
            start, end = (load(ranges.at[i, sequence, _tile(tile)], PER_ROW) for i in range(2))
            latest_start, earliest_end = (common[i, sequence, tile] for i in range(2))
            scale = stream.scale[0] * LOG2_E

            def add(first: Array, z: Array, _: Ref, softmax: Softmax) -> Softmax:
                def masked() -> Array:
                    key = plgpu.broadcasted_iota(jnp.int32, z.shape, 1, layout=MATRIX)
                    own_start, own_end = (broadcast_along(x - first, z.shape, 0) for x in (start, end))
                    return jnp.where((key >= own_start) & (key < own_end), _logits(pairs, z, scale), -jnp.inf)

                sees_all = (first >= latest_start) & (first + width <= earliest_end)
                return softmax.add(lax.cond(sees_all, lambda: _logits(pairs, z, scale), masked))[0]

            nothing = Softmax(zeros(TILE) + FLOOR, zeros(TILE))
            found = stream.over_keys(sequence, heads, tile, add, nothing, lambda i: i * width)
            for head, softmax in zip(stream.members(heads), found, strict=True):
                store(lse_ref.at[sequence, head, _tile(tile)], softmax.lse)

        batch, num_queries, num_heads, _ = pairs.q.shape
        shape = (batch, num_heads, round_up(num_queries, TILE))
        ranges = _whole_tiles(jnp.stack([pairs.start, pairs.end]), 2)
        starts, ends = ranges.reshape(2, batch, -1, TILE)
        inputs = (ranges, jnp.stack([starts.max(2), ends.min(2)]))
        lse = self._run("dense_lse", kernel, pairs, shape, TILE * stream_shape.heads, stream_shape, *inputs)
        return lse[..., :num_queries]

    def sum_heads(self, pairs: Pairs, per_head: Array, term: Term) -> Array:
        stream_shape = self._choose(pairs, self._widest(pairs), heads=0)
        width = stream_shape.keys

        def kernel(stream: TileStream, per_head_ref: Ref, sums_ref: Ref) -> None:
            sequence, tile, keys = block_index(stream.query_tiles, stream.key_blocks)
            scale = stream.scale[0] * LOG2_E

            def fetch(head: Array) -> Array:
                return load(per_head_ref.at[sequence, head, _tile(tile)], PER_ROW)

            def add(factor: Array, z: Array, _: Ref, sums: Array) -> Array:
                if term == "mass":
                    return sums + jnp.exp2(
                        _logits(pairs, z, scale) - broadcast_along(factor * LOG2_E, z.shape, 0)
                    )
                return sums + broadcast_along(factor, z.shape, 0) * jnp.maximum(z, 0.0)

            @pl.when(stream.sees(sequence, tile, keys))
            def _() -> None:
                sums = stream.over_heads(sequence, tile, keys, fetch, add, zeros(TILE, width))
                store(sums_ref.at[sequence, _tile(tile), pl.ds(stream.own(keys) * width, width)], sums)

        batch, num_queries, _, _ = pairs.q.shape
        num_keys = pairs.k.shape[1]
        shape = (batch, round_up(num_queries, TILE), round_up(num_keys, stream_shape.block_keys))
        sums = self._run(
            f"dense_{term}", kernel, pairs, shape, TILE * width, stream_shape, _whole_tiles(per_head, 2)
        )
        return sums[:, :num_queries, :num_keys]

    def score_gradients(self, pairs: Pairs, weights: Array, dy: Array) -> tuple[Array, Array]:
        batch, num_queries, num_heads, dim = pairs.q.shape
        num_keys = pairs.k.shape[1]
        lanes = round_up(dim, TILE)
        # Two heads' sums fit in registers only if they are narrow.
        most_bytes = 128 if card_for(self.target).portable else 256
        heads = 2 if lanes * pairs.q.dtype.itemsize <= most_bytes else 1
        for_dq, for_dk = (self._choose(pairs, TILE, x)._replace(rereads=True) for x in (heads, 0))
        dy = pad_to(dy, {1: round_up(num_queries, TILE), 2: round_up(num_keys, for_dk.block_keys)})
        # Few keys would leave the GPU idle, so the queries are dealt out to blocks whose sums XLA adds.
        blocks = config_for(Config, self.target).waves * card_for(self.target).multiprocessors
        splits = max(min(blocks // (batch * dy.shape[2] // for_dk.block_keys), dy.shape[1] // TILE), 1)

        def add_active(stream: TileStream, factor: Array, z: Array, streamed: Ref, total: Array) -> Array:
            # A NaN counts as active, so that it shows.
            active = stream.operands.split(jnp.where(z <= 0, 0.0, factor), streamed.shape[0])
            return stream.operands.multiply(active, terms_of(streamed), total)

        def of_queries(stream: TileStream, dy_ref: Ref, u_ref: Ref) -> None:
            sequence, heads, tile = block_index(stream.head_blocks, stream.query_tiles)

            def fetch(key_tile: Array) -> Array:
                return load(dy_ref.at[sequence, _tile(tile), _tile(key_tile)], MATRIX)

            add = functools.partial(add_active, stream)
            found = stream.over_keys(sequence, heads, tile, add, zeros(TILE, lanes), fetch)
            for head, u in zip(stream.members(heads), found, strict=True):
                store(u_ref.at[sequence, _tile(tile), head], u)

        def of_keys(stream: TileStream, dy_ref: Ref, weights_ref: Ref, dk_ref: Ref) -> None:
            sequence, keys, split = block_index(stream.key_blocks, splits)
            key_tile = stream.own(keys)

            def add_queries(i: Array, dk: Array) -> Array:
                tile = split + i * splits
                dy = load(dy_ref.at[sequence, _tile(key_tile), _tile(tile)], MATRIX)

                def fetch(head: Array) -> Array:
                    return load(weights_ref.at[sequence, head, _tile(tile)], PER_COLUMN)

                def add(weights: Array, z: Array, streamed: Ref, total: Array) -> Array:
                    return add_active(stream, dy * broadcast_along(weights, _SQUARE, 1), z, streamed, total)

                return stream.over_heads(sequence, tile, keys, fetch, add, dk, keys_first=True)

            tiles = div(stream.query_tiles - 1 - split, splits) + 1
            dk = lax.fori_loop(jnp.int32(0), tiles, add_queries, zeros(TILE, lanes))
            store(dk_ref.at[split, sequence, _tile(key_tile)], dk)

        shape = (batch, dy.shape[1], num_heads, lanes)
        u = self._run("dense_dq", of_queries, pairs, shape, TILE * lanes * for_dq.heads, for_dq, dy)
        inputs = (dy.swapaxes(1, 2), _whole_tiles(weights, 2))
        shape = (splits, batch, dy.shape[2], lanes)
        dk = self._run("dense_dk", of_keys, pairs, shape, TILE * lanes, for_dk, *inputs).sum(0)
        return u[:, :num_queries, :, :dim], dk[:, :num_keys, :dim]

    def _widest(self, pairs: Pairs) -> int:
        return config_for(Config, self.target).block_kv if pairs.k.shape[1] > TILE else TILE

    def _choose(self, pairs: Pairs, keys: int, heads: int) -> StreamShape:
        """Returns the largest shape up to these sizes that has room for two stages, or else the smallest."""
        ratio, num_keys = pairs.q.shape[2] // pairs.k.shape[2], pairs.k.shape[1]
        most = 1 if card_for(self.target).portable else config_for(Config, self.target).warpgroups
        smallest = StreamShape(TILE, min(heads, 1))
        for sizes in itertools.product((keys, TILE), (heads, smallest.heads), (most, 1)):
            shape = StreamShape(*sizes)
            is_used = ratio % shape.block_heads == 0 if heads else num_keys > shape.block_keys - shape.keys
            if is_used and shape.stages(self.target, pairs.q, pairs.k) == 2:
                return shape
        return smallest

    def _run(
        self,
        name: str,
        kernel: Callable[..., None],
        pairs: Pairs,
        shape: tuple[int, ...],
        per_warpgroup: int,
        stream_shape: StreamShape,
        *inputs: Array,
    ) -> Array:
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        blocks = math.prod(shape) // (per_warpgroup * stream_shape.warpgroups)
        return run_streams(name, kernel, pairs, inputs, result, blocks, stream_shape, self.target)
