"""The warm-up's dense steps as loops over the blocks of keys that a chunk of queries sees."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import warmup
from jaxops._core.args.indexer import tile_range
from jaxops._core.args.losses import WarmupArgs, WarmupGradArgs
from jaxops._core.chunks import chunk_shape
from jaxops._core.sizes import ceil_div
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Target
from jaxops._core.warmup import Pairs, Term
from jaxops._xla.flash import State
from jaxops._xla.steps import product

_Pair = tuple[Array, Array]


def indexer_warmup_loss(args: WarmupArgs, target: Target) -> tuple[Array, Array]:
    return warmup.loss(_Steps(target), args)


def indexer_warmup_loss_grad(args: WarmupGradArgs, target: Target) -> tuple[Array, Array, Array]:
    return warmup.gradient(_Steps(target), args)


@dataclasses.dataclass
class _Steps:
    target: Target

    @property
    def rounds_factors(self) -> bool:
        return self.target.platform != "cpu"

    def chunks(self, args: WarmupArgs) -> tuple[int, int]:
        if self.target.platform == "cpu":
            return chunk_shape(args.q.shape, max(min((1 << 22) // args.k.shape[1], 128), 1))
        return warmup.accelerator_chunks(args, warmup.CHUNK_PAIRS)

    def log_sum_exp(self, pairs: Pairs) -> Array:
        def add(first: Array, k: Array, z: Array, counts: Array, state: _Pair) -> _Pair:
            logits = jnp.where(counts[:, None], scaled_logits(z, pairs.scale, pairs.soft_cap), -jnp.inf)
            running_max, denominator = state
            new_max = jnp.maximum(running_max, logits.max(3))
            rescaled = denominator * jnp.exp(running_max - new_max)
            return new_max, rescaled + jnp.exp(logits - new_max[..., None]).sum(3)

        # A finite floor keeps the differences defined while a row has seen nothing.
        batch, queries, heads, _ = pairs.q.shape
        floor = jnp.full((batch, heads, queries), jnp.finfo(jnp.float32).min, jnp.float32)
        running_max, denominator = self._fold(pairs, add, (floor, jnp.zeros_like(floor)))
        return running_max + jnp.log(denominator)

    def sum_heads(self, pairs: Pairs, per_head: Array, term: Term) -> Array:
        def put(first: Array, k: Array, z: Array, counts: Array, sums: Array) -> Array:
            factor = per_head[..., None]
            if term == "mass":
                terms = jnp.exp(scaled_logits(z, pairs.scale, pairs.soft_cap) - factor)
            else:
                terms = factor * jnp.maximum(z, 0)
            return lax.dynamic_update_slice_in_dim(sums, terms.sum(1), first, 2)

        return self._fold(pairs, put, jnp.zeros((*pairs.start.shape, pairs.k.shape[1]), jnp.float32))

    def score_gradients(self, pairs: Pairs, weights: Array, dy: Array) -> tuple[Array, Array]:
        narrow = self.rounds_factors and pairs.q.dtype == pairs.k.dtype == jnp.bfloat16
        dtype = jnp.bfloat16 if narrow else jnp.float32
        weighted = (weights[..., None] * pairs.q.swapaxes(1, 2).astype(jnp.float32)).astype(dtype)

        def add(first: Array, k: Array, z: Array, counts: Array, sums: _Pair) -> _Pair:
            u, dk = sums
            keys = k.shape[2]
            part = jnp.where(counts, lax.dynamic_slice_in_dim(dy, first, keys, 2), 0)
            active = jnp.where(z <= 0, 0, part[:, None]).astype(dtype)  # A NaN is active, so that it shows.
            rows = product("bhts,bhtd->bsd", active, weighted, self.target)
            dk = lax.dynamic_update_slice_in_dim(
                dk, lax.dynamic_slice_in_dim(dk, first, keys, 1) + rows, first, 1
            )
            return u + product("bhts,bsd->bhtd", active, k[:, 0], self.target), dk

        u, dk = (jnp.zeros(x.shape, jnp.float32) for x in (weighted, pairs.k[:, :, 0]))
        u, dk = self._fold(pairs, add, (u, dk))
        return u.swapaxes(1, 2), dk

    def _fold(
        self, pairs: Pairs, step: Callable[[Array, Array, Array, Array, State], State], state: State
    ) -> State:
        """Calls `step(first key, keys, z, counts, state)` for each block. `z` is `[B, H, T, keys]`.

        The last block moves back to fit. `counts` marks the visible pairs that no earlier block had.
        """
        batch, queries, heads, dim = pairs.q.shape
        _, total, groups, _ = pairs.k.shape
        most = max((1 << (17 if self.target.platform == "cpu" else 26)) // (batch * heads * queries), 128)
        keys = ceil_div(total, ceil_div(total, most))
        grouped = pairs.q.swapaxes(1, 2).reshape(batch, groups, -1, dim)

        def body(block: Array, state: State) -> State:
            first = jnp.minimum(block * keys, total - keys)
            k = lax.dynamic_slice_in_dim(pairs.k, first, keys, 1).swapaxes(1, 2)
            z = product("bgrd,bgsd->bgrs", grouped, k, self.target).reshape(batch, heads, queries, keys)
            key = first + jnp.arange(keys, dtype=jnp.int32)[None, None]
            counts = (key >= jnp.maximum(pairs.start, block * keys)[..., None]) & (key < pairs.end[..., None])
            return step(first, k, z, counts, state)

        return lax.fori_loop(*tile_range(pairs.start.ravel(), pairs.end.ravel(), keys), body, state)
