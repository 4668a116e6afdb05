"""The calls of sparse attention.

A chunk holds a fixed amount of padded work. So the checked rows that cross one have many key heads or wide
rows of padding, which keeps their references small.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import sparse as bench
from jaxops._cli.bench.packed import packed_rows
from jaxops._cli.bench.scaled import beside_bfloat16
from jaxops._cli.cases import attention as dense
from jaxops._cli.cases import indexer
from jaxops._cli.cases.blocks import in_blocks
from jaxops._cli.cases.call import ROUNDING, Call, highest, in_pools
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import (
    ATTENTION,
    PAGED,
    PAGES,
    QUERIES,
    SCALE,
    SLOTS,
    Example,
    Labelled,
    ints,
)
from jaxops._cli.cases.inputs import BF16, F32, FP8, MIB, Input, K, given, key_indices, normal, page_table
from jaxops._cli.cases.record import Cases, Timed
from jaxops._cli.cases.scaled import DEEPSEEK, beside_scales, in_rows, in_storage


class Heads(NamedTuple):
    """How many heads the queries and the keys have, and their sizes."""

    query: int
    key: int
    dim: int
    value_dim: int | None = None
    """The values have the keys' size unless this is given."""
    latent: bool = False
    """Whether the values are the keys' first channels, and have no array of their own."""

    def q_and_k(self, dtype: DTypeLike, batch: int, queries: int, keys: int) -> dict[str, Input]:
        q = normal(dtype, batch, queries, self.query, self.dim)
        return dict(q=q, k=normal(dtype, batch, keys, self.key, self.dim))

    def attention(
        self,
        operator: Callable[..., object],
        dtype: DTypeLike,
        batch: int,
        queries: int,
        keys: int,
        sinks: bool,
    ) -> Call:
        """A call with `q`, `k` and `v`. With `sinks` it returns the log-sum-exp too."""
        value_dim = self.value_dim or self.dim
        arguments = dict(
            self.q_and_k(dtype, batch, queries, keys),
            v=value_dim if self.latent else normal(dtype, batch, keys, self.key, value_dim),
            sinks=normal(F32, self.query) if sinks else None,
            return_lse=sinks,
        )
        differentiated = sum(isinstance(x, Input) for x in arguments.values())
        return Call(operator, arguments, ROUNDING, differentiated, scratch=2048 * MIB)


LATENT = Heads(128, 1, 576, 512, latent=True)  # DeepSeek's form.
NSA = Heads(64, 4, 128)


def attention(
    batch: int,
    queries: int,
    keys: int,
    slots: int,
    heads: Heads,
    dtype: DTypeLike = BF16,
    sinks: bool = True,
    **options: object,
) -> Call:
    call = heads.attention(jaxops.sparse_attention, dtype, batch, queries, keys, sinks)
    return call.passing(indices=key_indices(keys, batch, queries, slots), **options)


def with_backward(forward: Call) -> Call:
    """Adds the backward pass to a call of `attention` with sinks. The cotangents are further inputs."""
    q, k, v = (forward.arguments[name] for name in "qkv")
    is_latent = isinstance(v, int)
    if is_latent:  # The program has the same arguments and results in both forms.
        v = normal(k.dtype, *k.shape[:3], v)

    def both(indices: Array, dout: Array, dlse: Array, **floats: Array) -> object:
        def attend(q: Array, k: Array, v: Array, sinks: Array) -> tuple[Array, Array]:
            return forward(q, k, sinks, indices) if is_latent else forward(q, k, v, sinks, indices)

        results, pull_back = jax.vjp(attend, *floats.values())
        return results, pull_back((dout, dlse))

    cotangents = dict(dout=normal(q.dtype, *q.shape[:3], v.shape[3]), dlse=normal(F32, *q.shape[:3]))
    return Call(both, dict(q=q, k=k, v=v) | forward.inputs | cotangents, scratch=forward.scratch)


def paged(
    lengths: Sequence[int],
    queries: int,
    slots: int,
    heads: Heads,
    page_size: int = 64,
    dtype: DTypeLike = BF16,
    stored: DTypeLike | None = None,
    pooled: bool = False,
    **options: object,
) -> Call:
    table = page_table(lengths, page_size)
    pages = functools.partial(normal, stored or dtype, table.size, heads.key, page_size)
    arguments = dict(
        q=normal(dtype, len(lengths), queries, heads.query, heads.dim),
        k_pages=pages(heads.dim),
        v_pages=heads.value_dim if heads.latent else pages(heads.value_dim or heads.dim),
        page_table=table,
        lengths=given(lengths),
        indices=key_indices(max(lengths), len(lengths), queries, slots),
        **options,
    )
    call = Call(jaxops.paged_sparse_attention, arguments, ROUNDING, scratch=64 * MIB)
    return in_pools(call, 2 * K * K) if pooled else call


def decode_step(lengths: Sequence[int], slots: int) -> Call:
    """A small indexer selects keys for sparse attention. The first five inputs are dense attention's."""

    def step(index_q: Array, index_pages: Array, weights: Array, top_k: int, **others: Array) -> Array:
        q, k_pages, v_pages, table, lengths = others.values()
        _, indices = jaxops.paged_lightning_indexer(
            index_q, index_pages, weights, table, lengths, top_k=top_k, sorted=False
        )
        return jaxops.paged_sparse_attention(q, k_pages, v_pages, table, lengths, indices)

    index_q, index_pages, weights, *_ = indexer.paged(lengths, 1, heads=4, dim=64).inputs.values()
    arguments = dense.attention(lengths, 1).inputs
    return Call(step, dict(arguments, index_q=index_q, index_pages=index_pages, weights=weights, top_k=slots))


def _drawn_attention(d: Draw) -> Call:
    arguments = dict(d.attention(), indices=d.indices, causal=False, deterministic=d.flag())
    return Call(jaxops.sparse_attention, arguments).passing(
        block_size=d.of(_BLOCK_SIZES), soft_cap=d.of((None, 9.0))
    )


def _drawn_gradient(d: Draw) -> Call:
    call = _drawn_attention(d)
    return dataclasses.replace(call, differentiated=len(call.inputs) - 1)


def _drawn_paged(d: Draw) -> Call:
    arguments = dict(d.attention(paged=True), **d.paged, indices=d.indices, block_size=d.of(_BLOCK_SIZES))
    return Call(jaxops.paged_sparse_attention, arguments)


def timed_sizes(platform: str) -> tuple[int, int, int, int]:
    """The batch, the queries, the keys and the slots."""
    return (1, 32, 8 * K, 2 * K) if platform == "cpu" else (1, 4 * K, 32 * K, 2 * K)


def _timed_attention(platform: str) -> Timed:
    sizes, blocks_backward = timed_sizes(platform), functools.partial(bench.blocks, backward=True)
    grouped = attention(1, 32 if platform == "cpu" else 8 * K, sizes[2], 16, NSA, sinks=False)
    return {
        "sparse/forward": (bench.forward, attention(*sizes, LATENT, sinks=False)),
        "sparse/backward": (bench.backward, attention(*sizes, LATENT, sinks=False)),
        "sparse/blocks-forward": (bench.blocks, in_blocks(grouped, 64)),
        "sparse/blocks-forward-alike": (bench.blocks, in_blocks(grouped, 64, common=11)),
        "sparse/blocks-backward": (blocks_backward, in_blocks(grouped, 64)),
        "sparse/blocks-backward-alike": (blocks_backward, in_blocks(grouped, 64, common=11)),
        "sparse/memory-32K": (bench.memory, attention(1, 32 * K, 32 * K, 2 * K, LATENT, sinks=False)),
    }


def _timed_paged(platform: str) -> Timed:
    _, queries, keys, slots = timed_sizes(platform)
    mixed = indexer.packed(paged([keys] * 8, 1, slots, LATENT), (queries // 4, *[1] * 7))
    return {
        "sparse/decode": (bench.decode, decode_step([32 * K] * (4 if platform == "cpu" else 32), 512)),
        "sparse/packed": (packed_rows, mixed),
        "scaled/sparse-latent": (
            beside_bfloat16(DEEPSEEK),
            paged([16 * K] * (4 if platform == "cpu" else 32), 1, 2048, LATENT),
        ),
    }


_BLOCK_SIZES = (1, 1, 1, 4, 6, 16, 64, 128)
_SMALL = dict(ATTENTION, v=Labelled("BSGD"), indices=SLOTS)
_SMALL_BLOCKS = dict(_SMALL, indices=ints("BTGK", -1, 16), block_size=4, key_range=(2, 47))
_SMALL_PAGED = dict(q=QUERIES, k_pages=Labelled("LP1pD"), v_pages=32, **PAGED, indices=SLOTS)
_SMALL_PAGED_BLOCKS = dict(_SMALL_PAGED, k_pages=PAGES, indices=ints("BTGK", -1, 4), block_size=4)
_with_lse = functools.partial(paged, return_lse=True)
_pooled = functools.partial(paged, pooled=True, k_scale=0.5)

SPARSE_ATTENTION = Cases(
    "sparse_attention",
    examples=[
        Example(
            jaxops.sparse_attention,
            dict(_SMALL, scale=SCALE, return_lse=True),
            "BTHD BTH",
            derivative="reverse",
        ),
        Example(
            jaxops.sparse_attention,
            _SMALL_BLOCKS,
            "BTHD",
            derivative="reverse",
            name="block_sparse_attention",
        ),
    ],
    checked={
        "plain": attention(1, 2304, 512, 64, Heads(4, 2, 64)),
        "odd": highest(attention(3, 5, 83, 7, Heads(9, 3, 20), F32)),
        "latent": attention(1, 24, 3000, 600, LATENT),
        "atomic": attention(2, 1100, 300, 70, Heads(8, 2, 128), deterministic=False),
        "soft-cap": attention(1, 24, 300, 100, LATENT).passing(soft_cap=2.0),
        "long": attention(1, 2100, 9000, 40, Heads(8, 8, 64)),
        "blocks-64": in_blocks(attention(2, 301, 1000, 5, Heads(32, 2, 128)), 64),
        "blocks-16-latent": in_blocks(attention(1, 24, 3000, 40, LATENT), 16),
        "blocks-4-long": in_blocks(attention(1, 2100, 2100, 10, Heads(6, 2, 64)), 4),
    },
    compiled={"attention-latent-32K": attention(1, 32 * K, 32 * K, 2048, LATENT)},
    drawn=_drawn_attention,
    timed=_timed_attention,
)

SPARSE_ATTENTION_GRAD = Cases(
    "sparse_attention_grad",
    compiled={
        "training-latent-32K": with_backward(attention(1, 32 * K, 32 * K, 2048, LATENT)),
        "training-grouped-atomic": with_backward(
            attention(2, 8 * K, 8 * K, 512, Heads(32, 8, 128), deterministic=False)
        ),
        "training-9-heads-float32": with_backward(attention(2, 512, 512, 64, Heads(9, 3, 64), F32)),
        "training-blocks-64": with_backward(in_blocks(attention(1, 32 * K, 32 * K, 16, NSA), 64)),
    },
    compiled_odd={
        "training-odd-83-tokens": with_backward(attention(3, 83, 83, 7, Heads(67, 1, 200, 20))),
        "training-odd-soft-cap": with_backward(attention(1, K, K, 256, LATENT).passing(soft_cap=50.0)),
    },
    drawn=_drawn_gradient,
)

PAGED_SPARSE_ATTENTION = Cases(
    "paged_sparse_attention",
    examples=[
        Example(jaxops.paged_sparse_attention, dict(_SMALL_PAGED, sinks=Labelled("H")), "BTHD"),
        Example(
            jaxops.paged_sparse_attention, _SMALL_PAGED_BLOCKS, "BTHD", name="paged_block_sparse_attention"
        ),
    ],
    checked={
        "plain": _with_lse([1000, 129], 1, 256, Heads(8, 2, 128)),
        "odd": highest(_with_lse([83, 3, 41], 3, 7, Heads(3, 3, 20), 5, F32)),
        "latent-fp8": _with_lse([5000, 700], 2, 2048, LATENT, stored=FP8),
        "long": _with_lse([900, 2000], 800, 40, Heads(8, 8, 128), 16),
        "packed": indexer.packed(_with_lse([900, 1, 280, 5], 1, 100, Heads(8, 2, 128)), (17, 1, 70, 0)),
        "blocks-128": in_blocks(_with_lse([5000, 700], 3, 16, NSA), 128),
        "blocks-16-fp8": in_blocks(_with_lse([900, 2000], 1, 20, Heads(8, 2, 128), 16, stored=FP8), 16),
        "scaled-latent": in_rows(_with_lse([5000, 700], 2, 2048, LATENT), DEEPSEEK),
        "scaled-plain-int8": beside_scales(_with_lse([900, 70], 3, 100, Heads(8, 2, 128)), jnp.int8, 64),
    },
    compiled={
        "paged-blocks-16": in_pools(in_blocks(paged([32 * K] * 8, 1, 128, LATENT), 16), 2 * K * K),
        "paged-latent": _pooled([32 * K] * 64, 1, 2048, LATENT),
        "paged-latent-fp8": _pooled([32 * K] * 4, 2, 2048, LATENT, stored=FP8),
        "paged-grouped-d64-fp8": _pooled([32 * K] * 8, 1, 512, Heads(32, 8, 64), 16, stored=FP8),
        "paged-latent-packed": indexer.packed(_pooled([32 * K] * 8, 1, 2048, LATENT), (64, *[1] * 7)),
    },
    compiled_odd={
        "paged-odd-page5-d20": _pooled([32 * K] * 2, 3, 7, Heads(3, 3, 20, 7), 5, F32, BF16),
        "paged-odd-scaled-latent": in_storage(paged([700, 90], 3, 200, LATENT), DEEPSEEK),
    },
    drawn=_drawn_paged,
    timed=_timed_paged,
)
