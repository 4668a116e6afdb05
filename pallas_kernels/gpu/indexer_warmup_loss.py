"""The warm-up loss for Hopper: the dense steps of `_warmup`, each a stream of 64 x 64 tiles of products.

A block, one warpgroup, keeps one tile of queries or keys in shared memory and streams the other's past it:
keys for a head's log-sum-exp and for its `u`, and heads for a tile of summed terms and for a tile of `dk`.
So no result needs atomics. Tiles that no query sees are skipped. Each streamed byte meets 64 rows, so L2's
bandwidth bounds it.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops import _warmup
from jaxops._sizes import pad_to, round_up
from jaxops._target import Support, Target
from jaxops._warmup import Pairs, Term, Warmup
from jaxops.pallas_kernels._softmax import FLOOR, LOG2_E
from jaxops.pallas_kernels.gpu._compat import generation, store
from jaxops.pallas_kernels.gpu._operands import multiply, terms_of
from jaxops.pallas_kernels.gpu._tile_stream import TILE, Stream, fits, run_streams
from jaxops.pallas_kernels.gpu._tiles import MATRIX, PER_COLUMN, PER_ROW, Ref, block_index, spread

_SQUARE = (TILE, TILE)


def support(target: Target, index_q: Any, index_k: Any, q: Any, k: Any) -> Support:
    if generation(target) != 9:
        return Support(f"the kernel needs Hopper's wgmma, which {target.kind} lacks")
    if index_q.shape[3] > 256:
        return Support(f"indexer heads of size {index_q.shape[3]} do not fit in registers; the limit is 256")
    for queries, keys in ((index_q, index_k), (q, k)):
        if not fits(queries, keys):
            return Support(f"tiles of {keys.dtype} keys of size {keys.shape[-1]} do not fit in shared memory")
    return Support()


def indexer_warmup_loss(problem: Warmup, *, target: Target) -> tuple[Array, Array]:
    return _warmup.loss(Steps(target), problem)


def _tile(index: Array) -> Any:
    return pl.ds(index * TILE, TILE)


def _load(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _zeros(*shape: int) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def _whole_tiles(x: Array, *axes: int) -> Array:
    return pad_to(x, {axis: round_up(x.shape[axis], TILE) for axis in axes})


@dataclasses.dataclass
class Steps:
    target: Target

    def log_sum_exp(self, pairs: Pairs) -> Array:
        def kernel(stream: Stream, start_ref: Ref, end_ref: Ref, lse_ref: Ref) -> None:
            sequence, head, tile = block_index(stream.heads, stream.query_tiles)
            start, end = (_load(ref.at[sequence, _tile(tile)], PER_ROW) for ref in (start_ref, end_ref))
            scale = stream.scale[0] * LOG2_E

            def add(key_tile: Array, z: Array, _: Ref, state: tuple[Array, Array]) -> tuple[Array, Array]:
                key = key_tile * TILE + plgpu.broadcasted_iota(jnp.int32, _SQUARE, 1, layout=MATRIX)
                visible = (key >= spread(start, _SQUARE, 0)) & (key < spread(end, _SQUARE, 0))
                logits = jnp.where(visible, z * scale, -jnp.inf)
                top = jnp.maximum(state[0], logits.max(axis=1))
                return top, state[1] * jnp.exp2(state[0] - top) + jnp.exp2(
                    logits - spread(top, _SQUARE, 0)
                ).sum(axis=1)

            state = (_zeros(TILE) + FLOOR, _zeros(TILE))
            top, total = stream.over_keys(sequence, head, tile, add, state)
            store(lse_ref.at[sequence, head, _tile(tile)], top * (1 / LOG2_E) + jnp.log(total))

        batch, queries, heads, _ = pairs.q.shape
        shape, ranges = (
            (batch, heads, round_up(queries, TILE)),
            (_whole_tiles(x, 1) for x in (pairs.start, pairs.end)),
        )
        return self._run("dense_lse", kernel, pairs, shape, TILE, *ranges)[..., :queries]

    def sum_heads(self, pairs: Pairs, per_head: Array, term: Term) -> Array:
        def kernel(stream: Stream, per_head_ref: Ref, sums_ref: Ref) -> None:
            sequence, tile, key_tile = block_index(stream.query_tiles, stream.key_tiles)
            scale = stream.scale[0] * LOG2_E

            def load(head: Array) -> Array:
                return _load(per_head_ref.at[sequence, head, _tile(tile)], PER_ROW)

            def add(factor: Array, z: Array, _: Ref, sums: Array) -> Array:
                if term == "mass":
                    return sums + jnp.exp2(z * scale - spread(factor * LOG2_E, _SQUARE, 0))
                return sums + spread(factor, _SQUARE, 0) * jnp.maximum(z, 0.0)

            @pl.when(stream.sees(sequence, tile, key_tile))
            def _() -> None:
                sums = stream.over_heads(sequence, tile, key_tile, load, add, _zeros(*_SQUARE))
                store(sums_ref.at[sequence, _tile(tile), _tile(key_tile)], sums)

        (batch, queries, _, _), keys = pairs.q.shape, pairs.k.shape[1]
        shape = (batch, round_up(queries, TILE), round_up(keys, TILE))
        sums = self._run(f"dense_{term}", kernel, pairs, shape, TILE * TILE, _whole_tiles(per_head, 2))
        return sums[:, :queries, :keys]

    def score_gradients(self, pairs: Pairs, weights: Array, dy: Array) -> tuple[Array, Array]:
        (batch, queries, heads, dim), keys = pairs.q.shape, pairs.k.shape[1]
        lanes, dy = round_up(dim, TILE), _whole_tiles(dy, 1, 2)

        def add_active(stream: Stream, factor: Array, z: Array, streamed: Ref, total: Array) -> Array:
            # A NaN counts as active, so that it shows.
            active = stream.operands.split(jnp.where(z <= 0, 0.0, factor), streamed.shape[0])
            return multiply(active, terms_of(streamed), total)

        def of_queries(stream: Stream, dy_ref: Ref, u_ref: Ref) -> None:
            sequence, head, tile = block_index(stream.heads, stream.query_tiles)

            def load(key_tile: Array) -> Array:
                return _load(dy_ref.at[sequence, _tile(tile), _tile(key_tile)], MATRIX)

            u = stream.over_keys(
                sequence, head, tile, lambda *x: add_active(stream, *x), _zeros(TILE, lanes), load
            )
            store(u_ref.at[sequence, _tile(tile), head], u)

        def of_keys(stream: Stream, dy_ref: Ref, weights_ref: Ref, dk_ref: Ref) -> None:
            sequence, key_tile = block_index(stream.key_tiles)

            def add_queries(tile: Array, dk: Array) -> Array:
                dy = _load(dy_ref.at[sequence, _tile(key_tile), _tile(tile)], MATRIX)

                def load(head: Array) -> Array:
                    return _load(weights_ref.at[sequence, head, _tile(tile)], PER_COLUMN)

                def add(weights: Array, *rest: Any) -> Array:
                    return add_active(stream, dy * spread(weights, _SQUARE, 1), *rest)

                return stream.over_heads(sequence, tile, key_tile, load, add, dk, keys_first=True)

            dk = lax.fori_loop(jnp.int32(0), jnp.int32(stream.query_tiles), add_queries, _zeros(TILE, lanes))
            store(dk_ref.at[sequence, _tile(key_tile)], dk)

        u = self._run("dense_dq", of_queries, pairs, (batch, dy.shape[1], heads, lanes), TILE * lanes, dy)
        inputs = dy.swapaxes(1, 2), _whole_tiles(weights, 2)
        dk = self._run("dense_dk", of_keys, pairs, (batch, dy.shape[2], lanes), TILE * lanes, *inputs)
        return u[:, :queries, :, :dim], dk[:, :keys, :dim]

    def _run(
        self,
        name: str,
        kernel: Callable[..., None],
        pairs: Pairs,
        shape: tuple[int, ...],
        per_block: int,
        *inputs: Array,
    ) -> Array:
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        return run_streams(name, kernel, pairs, inputs, result, math.prod(shape) // per_block, self.target)
