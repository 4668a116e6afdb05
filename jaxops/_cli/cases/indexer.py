"""The calls of the lightning indexer: over contiguous keys, its backward pass, and over pages."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import indexer as bench
from jaxops._cli.bench.packed import packed_rows
from jaxops._cli.cases.call import ROUNDING, Call, highest, in_pools
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import MASKS, PAGED, SLOTS, Example, Labelled, ints
from jaxops._cli.cases.inputs import (
    BF16,
    F16,
    F32,
    FP8,
    MIB,
    Input,
    K,
    given,
    key_indices,
    on_grid,
    page_table,
)
from jaxops._cli.cases.record import Cases, Timed


def forward(
    batch: int,
    queries: int,
    keys: int,
    heads: int = 64,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    ragged: bool = False,
    **options: object,
) -> Call:
    """A `ragged` call is given each sequence's numbers of queries and keys."""
    q = on_grid(dtype, batch, queries, heads, dim)
    arguments = dict(q=q, k=on_grid(dtype, batch, keys, dim), weights=on_grid(F32, batch, queries, heads))
    if ragged:
        arguments |= {"q_lengths": given([queries] * batch), "k_lengths": given([keys] * batch)}
    return Call(jaxops.lightning_indexer, {**arguments, **options}, scratch=2048 * MIB)


def _training(call: Call) -> Call:
    """Has the check compare the gradients too. Unlike the selection, they are not exact."""
    return dataclasses.replace(call, differentiated=3, tolerance=ROUNDING)


def backward(
    batch: int,
    queries: int,
    keys: int,
    slots: int = 2048,
    heads: int = 64,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    **options: object,
) -> Call:
    call = forward(batch, queries, keys, heads, dim, dtype).passing(
        indices=key_indices(keys, batch, queries, slots), dy=on_grid(F32, batch, queries, slots), **options
    )
    return dataclasses.replace(call, operator=jaxops.lightning_indexer_grad, tolerance=ROUNDING)


def paged(
    lengths: Sequence[int],
    queries: int,
    heads: int = 64,
    page_size: int = 64,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    stored: DTypeLike | None = None,
    pooled: bool = False,
    **options: object,
) -> Call:
    """A pool of fp8 keys has a scale for each token."""
    table = page_table(lengths, page_size)
    arguments = dict(
        q=on_grid(dtype, len(lengths), queries, heads, dim),
        k_pages=on_grid(stored or dtype, table.size, 1, page_size, dim),
        weights=on_grid(F32, len(lengths), queries, heads),
        page_table=table,
        lengths=given(lengths),
        **options,
    )
    is_scaled = pooled and (stored or dtype) == FP8
    # The scores, the scales and the candidates are far less than a pool's keys, which have 512 MiB or more.
    # To gather from scales in short rows, a TPU copies one layer of them, padded to 128 lanes.
    scratch = 32 * MIB + 16 * queries * sum(lengths) + (80 * MIB if is_scaled and page_size < 128 else 0)
    call = Call(jaxops.paged_lightning_indexer, arguments, scratch=scratch)
    if not pooled:
        return call
    pages = max(table.size, 4 * K * K // page_size)
    call = in_pools(call, pages * page_size)
    return call.passing(k_scale=on_grid(F32, 2, pages, page_size)) if is_scaled else call


def packed(call: Call, counts: Sequence[int]) -> Call:
    """A paged call with packed rows in place of its padded ones. Sequence `b` has `counts[b]` of them."""
    tokens = sum(counts)

    def as_packed(x: Input) -> Input:
        return dataclasses.replace(x, shape=(tokens, *x.shape[2:]), device_values=None)

    rows = {
        x: as_packed(call.arguments[x])
        for x in ("q", "weights", "indices", "candidates")
        if x in call.arguments
    }
    return call.passing(**rows, q_offsets=given([0, *itertools.accumulate(counts)]))


def second_stage(call: Call, keys: int, count: int = 1024, block_size: int = 16) -> Call:
    """Gives a call `count` candidates. The defaults, and the kept keys, are Kolibri 1.1's."""
    batch, queries, *_ = call.shape("q")
    candidates = key_indices(keys // block_size, batch, queries, count)
    return call.passing(candidates=candidates, block_size=block_size, keep_first=8, keep_last=128)


def drawn_operands(
    d: Draw, dtype: DTypeLike | None = None, key_type: DTypeLike | None = None
) -> dict[str, Input]:
    heads = d.heads // d.groups
    q, k = d.per_query(heads, d.dim, dtype=dtype), d.per_key(d.dim, dtype=key_type)
    return dict(q=q, k=k, weights=d.per_query(heads, dtype=d.of((F32, d.dtype))))


def _drawn_forward(d: Draw) -> Call:
    options = dict(top_k=d.slots, k_scale=d.of((None, 2.0)))
    return Call(jaxops.lightning_indexer, drawn_operands(d, d.of((d.dtype, d.stored)), d.stored) | options)


def _drawn_backward(d: Draw) -> Call:
    others = dict(indices=d.indices, dy=d.per_query(d.slots, dtype=F32), deterministic=d.flag())
    return Call(jaxops.lightning_indexer_grad, drawn_operands(d) | others)


def _drawn_paged(d: Draw) -> Call:
    q, _, weights = drawn_operands(d, d.of((d.dtype, d.stored))).values()
    arguments = dict(q=q, k_pages=d.pages(1, d.dim), weights=weights, **d.paged, top_k=d.slots)
    if d.flag():
        arguments |= dict(candidates=d.indices, block_size=d.of((1, 3, 16)), keep_last=d.of((0, 1)))
    return Call(jaxops.paged_lightning_indexer, arguments)


def _timed_contiguous(platform: str) -> Timed:
    rows: Timed = {}
    if platform == "cpu":
        rows["indexer/train-4K"] = bench.training, forward(1, 4 * K, 4 * K, 32, dtype=F32, top_k=512)
    else:
        parts = {"train": bench.training, "scores": bench.scoring, "backward": bench.backward}
        for size, part in itertools.product((8, 32), parts):
            rows[f"indexer/{part}-{size}K"] = parts[part], forward(1, size * K, size * K, top_k=2048)
    return rows | {"indexer/memory-128K": (bench.memory, forward(1, 128 * K, 128 * K, top_k=2048))}


def _timed_paged(platform: str) -> Timed:
    lengths = [32 * K] * 4 if platform == "cpu" else [64 * K] * 64
    counts, length = ((64, 1, 1, 1), 8 * K) if platform == "cpu" else ((512, *[1] * 7), 32 * K)
    second = {
        f"indexer/second-stage-{count}-of-{size}K": (
            bench.second_stage,
            second_stage(paged([size * K] * 8, 1, 12, top_k=2184, sorted=False), size * K, count),
        )
        for count, size in ((1024, 32), (1024, 512), (256, 512))
    }
    return second | {
        "indexer/decode": (bench.decode, paged(lengths, 1, top_k=2048)),
        "indexer/packed": (packed_rows, packed(paged([length] * len(counts), 1, top_k=2048), counts)),
    }


_SMALL = dict(q=Labelled("BTHD"), k=Labelled("BSD"), weights=Labelled("BTH"), **MASKS)
_SMALL_PAGED = dict(q=Labelled("BTHD"), k_pages=Labelled("LP1pD"), weights=Labelled("BTH"), **PAGED)
_ragged = functools.partial(forward, ragged=True)
_pooled = functools.partial(paged, pooled=True)

LIGHTNING_INDEXER = Cases(
    "lightning_indexer",
    examples=[
        Example(
            jaxops.lightning_indexer,
            dict(_SMALL, k_scale=Labelled("BS", 1, 3), top_k=3),
            "BTK BTK",
            derivative="reverse",
        )
    ],
    checked={
        "plain": _training(forward(1, 64, 256, top_k=128)),
        "odd": highest(_training(forward(3, 11, 83, 3, 20, F32, top_k=7))),
        "fp8": forward(2, 33, 700, 32, 128, FP8, top_k=300),
        "atomic": _training(forward(1, 300, 600, 32, 64, top_k=300, deterministic=False)),
        "long": forward(1, 4300, 2200, 4, 32, top_k=100, causal=False),
        "long-backward": backward(1, 4300, 17_000, 600, 4, 32),
    },
    compiled={
        "forward-128K": _ragged(1, 128 * K, 128 * K),
        "forward-32-heads-fp8": _ragged(
            2, 8 * K, 8 * K, 32, dtype=FP8, k_scale=on_grid(F32, 2, 8 * K), top_k=512, sorted=False
        ),
        "forward-1M-keys": _ragged(1, K, K * K),
        "forward-4-heads-float32": _ragged(2, 512, 512, 4, 64, F32, top_k=64),
    },
    compiled_odd={"forward-odd-83-tokens": highest(_ragged(3, 83, 83, 3, 20, F32, top_k=7))},
    compiled_for_gpu={"forward-odd-float16": _ragged(1, 300, 300, 130, 256, F16)},
    drawn=_drawn_forward,
    timed=_timed_contiguous,
)

LIGHTNING_INDEXER_GRAD = Cases(
    "lightning_indexer_grad",
    examples=[
        Example(
            jaxops.lightning_indexer_grad, dict(_SMALL, indices=SLOTS, dy=Labelled("BTK")), "BTHD BSD BTH"
        )
    ],
    compiled={
        "backward-128K": backward(1, 128 * K, 128 * K),
        "backward-atomic": backward(
            2, 8 * K, 8 * K, 512, 32, weights=on_grid(BF16, 2, 8 * K, 32), deterministic=False
        ),
        "backward-4-heads-float32": backward(2, 512, 512, 64, 4, 64, F32),
    },
    compiled_odd={
        "backward-odd-83-tokens": highest(backward(3, 83, 83, 7, 3, 20, F32)),
        "backward-odd-d192": backward(1, 100, 100, 300, 100, 192, F32),
    },
    drawn=_drawn_backward,
)

PAGED_LIGHTNING_INDEXER = Cases(
    "paged_lightning_indexer",
    examples=[
        Example(
            jaxops.paged_lightning_indexer,
            dict(_SMALL_PAGED, k_scale=Labelled("LPp", 1, 3), top_k=3),
            "BTK BTK",
        ),
        Example(
            jaxops.paged_lightning_indexer,
            dict(_SMALL_PAGED, candidates=ints("BTK", -1, 4), block_size=4, keep_last=1, top_k=3),
            "BTK BTK",
            name="second_stage",
        ),
    ],
    checked={
        "plain": paged([1000, 129], 1, top_k=128),
        "odd": paged([83, 3, 41], 3, 3, 5, 20, top_k=7),
        "long-fp8": paged([140_000, 3000], 2, page_size=32, stored=FP8, top_k=2048),
        "packed": packed(paged([900, 1, 280, 5], 1, 4, top_k=100), (17, 1, 70, 0)),
        "second-stage": second_stage(paged([30_000, 3000], 2, 12, top_k=700), 30_000, count=300),
    },
    compiled={
        "paged-decode": _pooled([128 * K] * 64, 1),
        "paged-decode-fp8-keys": _pooled([128 * K] * 8, 1, page_size=32, stored=FP8),
        "paged-decode-d64": _pooled([32 * K] * 8, 1, 4, 16, 64, top_k=512),
        "paged-prefill-fp8": _pooled([64 * K] * 2, 256, page_size=256, dtype=FP8),
        "paged-packed": packed(_pooled([64 * K] * 8, 128), (512, *[1] * 7)),
        "paged-second-stage": second_stage(_pooled([128 * K] * 32, 1, 12, top_k=2184), 128 * K),
    },
    compiled_odd={"paged-odd-page5-d20": _pooled([83] * 2, 3, 3, 5, 20, top_k=7)},
    drawn=_drawn_paged,
    timed=_timed_paged,
)
