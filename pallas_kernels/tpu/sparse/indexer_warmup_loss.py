"""The warm-up loss for TPU: the dense steps of `jaxops._core.warmup`, over tiles of queries and keys.

A grid step multiplies one head's tile of queries by a tile of keys, and adds to a result that stays in vector
memory along the grid's inner axes. Tiles that no query sees are neither fetched nor multiplied. The matrix
unit bounds wide heads, and the exponentials narrow ones.

The loss is that of the dense warm-up stage of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._core import warmup
from jaxops._core.args.indexer import tile_range
from jaxops._core.args.losses import WarmupArgs, WarmupGradArgs, WarmupSpec
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Support, Target
from jaxops._core.warmup import Pairs, Term
from jaxops.pallas_kernels.common.softmax import FLOOR
from jaxops.pallas_kernels.tpu.lib.launch import Ref, laid_out_as_whole, launch, refusal
from jaxops.pallas_kernels.tpu.lib.tiles import div, multiply
from jaxops.pallas_kernels.tpu.sparse.plan import soft_cap_drawback

_WIDEST = 1024


@dataclasses.dataclass(frozen=True)
class Config:
    block: int = 512
    """The most queries, and the most keys, in one tile."""
    chunk_pairs: int = warmup.CHUNK_PAIRS


def support(spec: WarmupSpec, target: Target) -> Support:
    if (dim := max(x.shape[-1] for x in spec.arrays)) > _WIDEST:
        return Support(f"heads of size {dim} do not fit in vector memory; the limit is {_WIDEST}")
    return Support(refusal(target, *(x.dtype for x in spec.arrays)), soft_cap_drawback(spec.soft_cap))


def indexer_warmup_loss(args: WarmupArgs, target: Target) -> tuple[Array, Array]:
    return warmup.loss(Steps(target), args)


def indexer_warmup_loss_grad(args: WarmupGradArgs, target: Target) -> tuple[Array, Array, Array]:
    return warmup.gradient(Steps(target), args)


@dataclasses.dataclass
class Steps:
    """The TPU's kernels for the steps that `warmup.loss` and `warmup.gradient` are made of.

    An array's axes are named as in `_Grid`.
    """

    target: Target
    rounds_factors = True

    def chunks(self, args: WarmupArgs) -> tuple[int, int]:
        return warmup.accelerator_chunks(args, config_for(Config, self.target).chunk_pairs)

    def log_sum_exp(self, pairs: Pairs) -> Array:
        def add(z: Array, tiles: _Tiles, ranges_ref: Ref, lse_ref: Ref) -> None:
            key = tiles.first_key + lax.broadcasted_iota(jnp.int32, z.shape, 1)
            in_range = (key >= ranges_ref[:, :1]) & (key < ranges_ref[:, 1:])
            logits = jnp.where(in_range, scaled_logits(z, tiles.scale, pairs.soft_cap), -jnp.inf)
            running_max = jnp.maximum(jnp.maximum(lse_ref[...], logits.max(1, keepdims=True)), FLOOR)
            denominator = jnp.exp(lse_ref[...] - running_max) + jnp.exp(logits - running_max).sum(
                1, keepdims=True
            )
            lse_ref[...] = running_max + jnp.log(denominator)

        ranges = jnp.stack([pairs.start, pairs.end], 2)
        grid = _Grid(pairs, "bhts", self.target)
        return grid.run("dense_lse", add, [(ranges, "bt.")], ("bht.", 1), start=-jnp.inf)[..., 0]

    def sum_heads(self, pairs: Pairs, per_head: Array, term: Term) -> Array:
        def add(z: Array, tiles: _Tiles, per_head_ref: Ref, sums_ref: Ref) -> None:
            factor = per_head_ref[...]
            sums_ref[...] += (
                jnp.exp(scaled_logits(z, tiles.scale, pairs.soft_cap) - factor)
                if term == "mass"
                else factor * jnp.maximum(z, 0.0)
            )

        return _Grid(pairs, "btsh", self.target).run(
            f"dense_{term}", add, [(per_head[..., None], "bht.")], ("bts", 0)
        )

    def score_gradients(self, pairs: Pairs, weights: Array, dy: Array) -> tuple[Array, Array]:
        def of_queries(z: Array, tiles: _Tiles, dy_ref: Ref, u_ref: Ref) -> None:
            # A NaN is active, and shows.
            u_ref[...] += multiply(jnp.where(z <= 0, 0.0, dy_ref[...]), tiles.k, (1, 0))

        def of_keys(z: Array, tiles: _Tiles, dy_ref: Ref, weights_ref: Ref, dk_ref: Ref) -> None:
            dk_ref[...] += multiply(jnp.where(z <= 0, 0.0, dy_ref[...] * weights_ref[...]), tiles.q, (0, 0))

        dim = pairs.q.shape[3]
        inputs = [(dy, "bts"), (weights[..., None], "bht.")]
        lanes = round_up(dim, TPU_LANES)
        u = _Grid(pairs, "bhts", self.target).run("dense_dq", of_queries, inputs[:1], ("bht.", lanes))
        dk = _Grid(pairs, "bsth", self.target).run("dense_dk", of_keys, inputs, ("bs.", lanes))
        return laid_out_as_whole(u[..., :dim].swapaxes(1, 2), self.target), dk[..., :dim]


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """One grid step's tiles."""

    q: Array
    k: Array
    first_key: Array
    scale: Array


@dataclasses.dataclass(frozen=True)
class _Grid:
    """A grid whose axes come in `order`, a string with a letter for each.

    `b` is sequences, `h` heads, `g` key heads, `t` queries and `s` keys. In an array's axes, `.` is one that
    is not cut.
    """

    pairs: Pairs
    order: str
    target: Target

    @property
    def sizes(self) -> dict[str, int]:
        batch, num_queries, num_heads, _ = self.pairs.q.shape
        _, num_keys, num_groups, _ = self.pairs.k.shape
        return {"b": batch, "h": num_heads, "g": num_groups, "t": num_queries, "s": num_keys}

    def tile(self, axis: str) -> int:
        if axis not in "ts":
            return 1
        size = self.sizes[axis]
        most = config_for(Config, self.target).block
        return round_up(pl.cdiv(size, pl.cdiv(size, most)), min(most, TPU_LANES))

    def padded(self, x: Array, axes: str) -> Array:
        return pad_to(
            x, {i: round_up(x.shape[i], self.tile(axis)) for i, axis in enumerate(axes) if axis in "ts"}
        )

    def seen(self, at: dict[str, Array], ranges_ref: Ref) -> tuple[Array, Array]:
        """Returns the range of key tiles that this tile of queries sees."""
        index = 2 * (at["b"] * pl.cdiv(self.sizes["t"], self.tile("t")) + at["t"])
        return ranges_ref[index], ranges_ref[index + 1]

    def spec(self, shape: Sequence[int], axes: str, is_input: bool = True) -> pl.BlockSpec:
        def corner(*args: Any) -> list[Any]:
            at = dict(zip(self.order, args, strict=False))
            if is_input:  # A step that does nothing asks for a block that is there already.
                first, stop = self.seen(at, args[4])
                sees = (at["s"] >= first) & (at["s"] < stop)
                at["s"] = jnp.clip(at["s"], first, jnp.maximum(stop - 1, 0))
                at["h"] = jnp.where(sees, at["h"], 0) if self.order[-1] == "h" else at["h"]
            at["g"] = div(at["h"], self.sizes["h"] // self.sizes["g"])
            return [at.get(axis, 0) for axis in axes]

        block = [
            n if axis == "." else self.tile(axis) if axis in "ts" else None
            for n, axis in zip(shape, axes, strict=True)
        ]
        return pl.BlockSpec(block, lambda *args: tuple(corner(*args)))

    def run(
        self,
        name: str,
        add: Callable[..., None],
        inputs: list[tuple[Array, str]],
        result: tuple[str, int],
        start: float = 0,
    ) -> Array:
        """Calls `add(products, tiles, *inputs, result)`. `result` is its axes and the size of its `.`."""
        pairs = self.pairs
        axes, width = result
        dtype = jnp.bfloat16 if pairs.q.dtype == pairs.k.dtype == jnp.bfloat16 else jnp.float32
        q, k = (
            pad_to(x.astype(dtype), {3: round_up(x.shape[3], TPU_LANES)}).swapaxes(1, 2)
            for x in (laid_out_as_whole(pairs.q, self.target), pairs.k)
        )
        inputs = [(self.padded(x, names), names) for x, names in [(q, "bht."), (k, "bgs."), *inputs]]
        start_of, end_of = (
            self.padded(x, "bt").reshape(len(x), -1, self.tile("t")) for x in (pairs.start, pairs.end)
        )
        exact = [self.sizes.get(axis, width) for axis in axes]
        shape = [round_up(n, self.tile(axis)) for n, axis in zip(exact, axes, strict=True)]
        summed = [axis for axis in self.order if axis not in axes]

        def kernel(ranges_ref: Ref, scale_ref: Ref, q_ref: Ref, k_ref: Ref, *refs: Ref) -> None:
            at = {axis: pl.program_id(i) for i, axis in enumerate(self.order)}
            first, stop = self.seen(at, ranges_ref)

            @pl.when(sum(at[axis] for axis in summed) == 0)
            def _() -> None:
                refs[-1][...] = jnp.full(refs[-1].shape, start, jnp.float32)

            @pl.when((at["s"] >= first) & (at["s"] < stop))
            def _() -> None:
                tiles = _Tiles(q_ref[...], k_ref[...], at["s"] * self.tile("s"), scale_ref[0])
                add(multiply(tiles.q, tiles.k, (1, 1)), tiles, *refs)

        found = launch(
            kernel,
            name=name,
            target=self.target,
            out_shape=jax.ShapeDtypeStruct(shape, jnp.float32),
            num_scalar_prefetch=2,
            grid=tuple(pl.cdiv(self.sizes[axis], self.tile(axis)) for axis in self.order),
            parallel_axes=4 - len(summed),
            own_copies=False,
            in_specs=[self.spec(x.shape, names) for x, names in inputs],
            out_specs=self.spec(shape, axes, is_input=False),
        )(
            jnp.stack(tile_range(start_of, end_of, self.tile("s")), 2).ravel(),
            pairs.scale[None],
            *(x for x, _ in inputs),
        )
        return found[tuple(slice(n) for n in exact)]
