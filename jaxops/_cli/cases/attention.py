"""The calls of `paged_attention`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import attention as bench
from jaxops._cli.bench.scaled import beside_bfloat16
from jaxops._cli.cases import servers
from jaxops._cli.cases.call import ROUNDING, Call, highest, in_pools
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import HEAD_SCALES, PAGED, PAGES, QUERIES, Example, Labelled
from jaxops._cli.cases.inputs import BF16, F32, FP8, MIB, Input, K, given, normal, page_table
from jaxops._cli.cases.record import Cases, Timed
from jaxops._cli.cases.scaled import DEEPSEEK, FP8_HEADS, INT8_HEADS, beside_scales, in_rows, in_storage


def attention(
    lengths: Sequence[int],
    queries: int,
    heads: tuple[int, int] = (32, 8),
    page_size: int = 64,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    stored: DTypeLike | None = None,
    capacity: int = 0,
    pooled: bool = False,
    **options: object,
) -> Call:
    """The table has room for `capacity` tokens a row. With `q_offsets`, `queries` counts all rows.

    A `pooled` call is as a `PagedKVCache` makes it: over one layer of its pools, with a count of queries.
    """
    packed = "q_offsets" in options
    table = page_table([capacity or length for length in lengths], page_size)
    pages = normal(stored or dtype, table.size, heads[1], page_size, dim)
    q = normal(dtype, *(() if packed else (len(lengths),)), queries, heads[0], dim)
    arguments = dict(q=q, k_pages=pages, v_pages=pages, page_table=table, lengths=given(lengths), **options)
    if pooled and not packed:
        arguments["q_lengths"] = given([queries] * len(lengths))
    # Copies of the queries and the results, and the partial results of split keys.
    scratch = 24 * MIB + (8 if packed else 3) * q.nbytes
    call = Call(jaxops.paged_attention, arguments, ROUNDING, scratch=scratch)
    return in_pools(call, 256 * K) if pooled else call


def latent(
    lengths: Sequence[int],
    queries: int,
    heads: int,
    page_size: int = 64,
    dims: tuple[int, int] = (576, 512),
    **options: Any,
) -> Call:
    """The values are the keys' first channels. By default the sizes are DeepSeek's."""
    call = attention(lengths, queries, (heads, 1), page_size, dims[0], **options).passing(v_pages=dims[1])
    return dataclasses.replace(call, scratch=call.scratch + 16 * MIB)  # Its partial results are wide.


def trees(batch: int, size: int) -> Input:
    """Binary trees, stored level by level. Each row sees itself and its ancestors."""
    mask = np.eye(size, dtype=bool)
    for row in range(1, size):
        mask[row] |= mask[(row - 1) // 2]
    return given(np.broadcast_to(mask, (batch, size, size)), bool)


def _scattered(batch: int, queries: int) -> dict[str, Any]:
    """Masks under which no query's range follows from the lengths."""
    positions = np.arange(batch * queries).reshape(batch, queries) * 613 % 2900 - 30
    return dict(q_positions=given(positions), compression=4, window=1500, key_range=(5, 650))


def _drawn(d: Draw) -> Call:
    causal = d.flag()
    masks = dict(causal=causal, window=d.of((None, 50)) if causal else None, soft_cap=d.of((None, 9.0)))
    operands = d.attention(paged=True)
    tree = d.per_query(d.queries, dtype=bool) if causal and d.queries <= 64 and d.flag() else None
    return Call(jaxops.paged_attention, dict(operands, tree_mask=tree, **d.paged, **masks))


def _timed(platform: str) -> Timed:
    if platform == "cpu":
        return {
            "attention/decode-short": (bench.attention, attention([512] * 4, 1, capacity=16 * K)),
            "attention/decode-full": (bench.attention, attention([16 * K] * 4, 1)),
            "attention/decode-short-float32": (bench.attention, _float32([512] * 4, 1, capacity=16 * K)),
            "attention/decode-full-float32": (bench.attention, _float32([16 * K] * 4, 1)),
            "attention/decode-4K": (bench.attention, attention([4 * K] * 4, 1)),
            "attention/decode-4K-float32": (bench.attention, _float32([4 * K] * 4, 1)),
            "attention/decode-one-long": (bench.attention, attention([64 * K], 1, (4, 1))),
            "attention/decode-fp8": (bench.attention, attention([16 * K] * 4, 1, stored=FP8)),
            "attention/prefill-float32": (bench.attention, _float32([K], K)),
            "attention/prefill-4K-float32": (bench.attention, _float32([4 * K], 4 * K, (8, 2))),
            "attention/prefill-d64-float32": (bench.attention, _float32([K], K, dim=64)),
            "attention/prefill-4K-d64-float32": (bench.attention, _float32([4 * K], 4 * K, (8, 2), dim=64)),
            "attention/prefill": (bench.attention, attention([K], K)),
            "attention/latent-decode-16": (bench.latent, latent([4 * K] * 4, 1, 16)),
            "attention/latent-decode-16-float32": (bench.latent, latent([4 * K] * 4, 1, 16, dtype=F32)),
            "attention/latent-decode-128": (bench.latent, latent([4 * K] * 4, 1, 128)),
            "attention/latent-decode-128-float32": (bench.latent, latent([4 * K] * 4, 1, 128, dtype=F32)),
            "attention/window-1K": (bench.window, attention([K] * 4, 1, window=64)),
            "attention/window-32K": (bench.window, attention([32 * K] * 4, 1, window=64)),
            "attention/tree": (bench.tree, attention([2 * K] * 4, 16, tree_mask=trees(4, 16))),
        }
    # The references hold every logit, and a TPU has as little as 16 GiB for them.
    batch, prefill = (64, 8 * K) if platform == "gpu" else (32, 4 * K)
    return {
        "attention/decode": (bench.attention, attention([8 * K] * batch, 1)),
        "attention/decode-one-long": (bench.attention, attention([128 * K], 1)),
        "attention/decode-fp8": (bench.attention, attention([8 * K] * batch, 1, stored=FP8)),
        "attention/decode-short": (bench.attention, attention([512] * batch, 1, capacity=8 * K)),
        "attention/decode-8x1K": (functools.partial(bench.attention, times=32), attention([K] * 8, 1)),
        "attention/prefill": (bench.attention, attention([prefill], prefill)),
        "attention/prefill-chunk": (bench.attention, attention([32 * K], 512)),
        "attention/latent-decode-16": (bench.latent, latent([8 * K] * batch, 1, 16)),
        "attention/latent-decode-128": (bench.latent, latent([8 * K] * batch, 1, 128)),
        "attention/latent-prefill-chunk": (bench.latent, latent([8 * K], prefill // 16, 128)),
        "attention/tree": (bench.tree, attention([8 * K] * 16, 32, tree_mask=trees(16, 32))),
    }


def _timed_with_scales(platform: str) -> Timed:
    batch, both = 4 if platform == "cpu" else 32, beside_bfloat16(INT8_HEADS, FP8_HEADS)
    return {
        "scaled/decode-4K": (both, attention([4 * K] * batch, 1)),
        "scaled/decode-16K": (both, attention([16 * K] * batch, 1)),
        "scaled/latent-decode": (beside_bfloat16(DEEPSEEK), latent([16 * K] * batch, 1, 16)),
    }


_SMALL = dict(q=QUERIES, k_pages=PAGES, v_pages=PAGES, **PAGED, sinks=Labelled("H"), v_scale=HEAD_SCALES)
_float32 = functools.partial(attention, dtype=F32)
_with_lse = functools.partial(attention, return_lse=True)
_pooled = functools.partial(attention, pooled=True)
_pooled_latent = functools.partial(latent, pooled=True)

PAGED_ATTENTION = Cases(
    "paged_attention",
    examples=[
        Example(jaxops.paged_attention, dict(_SMALL, return_lse=True), "BTHD BTH", "BH", derivative=None)
    ],
    checked={
        "plain": _with_lse([1000, 129], 1, (8, 2)),
        "odd": highest(_with_lse([83, 3, 41], 3, (6, 2), 5, 20, F32, window=50, sinks=0.5)),
        "fp8": _with_lse([2100, 1, 700], 1, (9, 3), 16, 64, stored=FP8, k_scale=0.5, v_scale=2.0),
        "wide": _with_lse([700, 17], 17, (4, 2), 128, 256, soft_cap=30.0),
        "packed": _with_lse([900, 1, 280], 300, (8, 2), q_offsets=(0, 17, 18, 298)),
        "masks": _with_lse([700, 90], 9, (4, 2), **_scattered(2, 9)),
        "long-decode": _with_lse([40_000, 5, 3000], 1, (8, 2)),
        "long-prefill": _with_lse([2500], 2304, (8, 2)),
        "latent": latent([9000, 1, 700], 1, 16, return_lse=True),
        "latent-128-heads-fp8": latent([2100, 70], 2, 128, stored=FP8, k_scale=0.5, return_lse=True),
        "latent-prefill": latent([900, 70], 70, 16, return_lse=True),
        "tree": _with_lse([2100, 64, 150], 64, (8, 2), tree_mask=trees(3, 64)),
        "tree-window": _with_lse([700, 40], 13, (4, 2), tree_mask=trees(2, 13), window=3),
        "scaled-int8": in_rows(_with_lse([2100, 1, 700], 3, (8, 2)), INT8_HEADS),
        "scaled-plain-fp8": beside_scales(_with_lse([900, 70], 1, (9, 3), 16, 64), FP8, 32),
        "scaled-latent": in_rows(latent([2100, 70], 1, 16, return_lse=True), DEEPSEEK),
        **servers.CHECKED,
    },
    compiled={
        "attention-decode-64x8K": _pooled([8 * K] * 64, 1),
        "attention-decode-1x128K": _pooled([128 * K], 1),
        "attention-decode-fp8": _pooled([8 * K] * 64, 1, stored=FP8, k_scale=0.5, v_scale=2.0),
        "attention-decode-page16-d64": _pooled([4 * K] * 8, 1, (9, 3), 16, 64, window=1000, sinks=1.0),
        "attention-decode-page256-d256": _pooled([8 * K] * 8, 1, (16, 8), 256, 256, soft_cap=50.0),
        "attention-decode-page16-fp8": _pooled([4 * K] * 8, 1, (64, 8), 16, 64, stored=FP8),
        "attention-decode-float32": _pooled([4 * K] * 8, 1, (9, 3), 64, 64, F32),
        "attention-decode-32-heads": _pooled([4 * K] * 8, 1, (32, 32)),
        "attention-prefill-8K": _pooled([8 * K], 8 * K),
        "attention-prefill-chunk": _pooled([128 * K], 128),
        "attention-prefill-fp8": _pooled([8 * K] * 4, 512, stored=FP8, window=4096, soft_cap=30.0),
        "attention-prefill-d64": _pooled([4 * K] * 4, 512, (9, 3), 16, 64),
        "attention-prefill-d256": _pooled([8 * K] * 2, 2 * K, (16, 8), 128, 256),
        "attention-packed": _pooled([8 * K] * 32, 2 * K, q_offsets=given(range(0, 2 * K + 1, 64))),
        "attention-latent-decode-16": _pooled_latent([8 * K] * 64, 1, 16),
        "attention-latent-decode-128": _pooled_latent([8 * K] * 64, 1, 128),
        "attention-latent-decode-fp8": _pooled_latent([8 * K] * 64, 1, 16, stored=FP8, k_scale=0.5),
        "attention-latent-prefill-chunk": _pooled_latent([32 * K], 512, 128),
        "attention-tree-window": _pooled([8 * K] * 16, 64, tree_mask=trees(16, 64), window=1024),
    },
    compiled_odd={
        "attention-odd-83-tokens": _pooled([83] * 3, 83, (3, 3), 16, 32, F32),
        "attention-odd-page5-d20": _pooled([83] * 2, 3, (6, 2), 5, 20, causal=False),
        "attention-odd-highest-d256": highest(_pooled([512] * 2, 7, (4, 2), 64, 256, F32)),
        "attention-odd-mixed-types": _pooled([1100], 17, (4, 1), 16, 192, F32, FP8),
        "attention-odd-masks": _pooled([700, 90], 9, (4, 2), **_scattered(2, 9)),
        "attention-odd-latent-tree": _pooled_latent([83] * 2, 7, 3, 16, (40, 32), tree_mask=trees(2, 7)),
        "attention-odd-scaled-int8": in_storage(attention([700, 90], 3, (8, 2)), INT8_HEADS),
    },
    drawn=_drawn,
    timed=lambda platform: _timed(platform) | _timed_with_scales(platform) | servers.timed(platform),
)
