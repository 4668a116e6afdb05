"""The calls of the indexer of blocks, over contiguous keys and over pages."""

import dataclasses
from collections.abc import Sequence

from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import block_indexer as bench
from jaxops._cli.cases import indexer
from jaxops._cli.cases.call import ROUNDING, Call, highest, with_gradient
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import MASKS, PAGED, Example, Labelled
from jaxops._cli.cases.inputs import BF16, F32, FP8, MIB, K, given
from jaxops._cli.cases.record import Cases, Timed

MINIMAX = dict(block_size=128, top_k=16, keep_last=1)


def _of_blocks(call: Call) -> Call:
    """A call of the lightning indexer, without its weights."""
    arguments = MINIMAX | {name: x for name, x in call.arguments.items() if name != "weights"}
    operator = jaxops.paged_block_indexer if "k_pages" in arguments else jaxops.block_indexer
    return dataclasses.replace(call, operator=operator, arguments=arguments)


def forward(
    batch: int,
    queries: int,
    keys: int,
    heads: int = 4,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    **options: object,
) -> Call:
    call = _of_blocks(indexer.forward(batch, queries, keys, heads, dim, dtype)).passing(**options)
    return dataclasses.replace(call, scratch=1024 * MIB)


def paged(
    lengths: Sequence[int],
    queries: int,
    heads: int = 4,
    page_size: int = 64,
    dim: int = 128,
    stored: DTypeLike = BF16,
    pooled: bool = False,
    **options: object,
) -> Call:
    call = indexer.paged(lengths, queries, heads, page_size, dim, stored=stored, pooled=pooled)
    return _of_blocks(call).passing(**options)


def _training(call: Call) -> Call:
    return dataclasses.replace(call, differentiated=2, tolerance=ROUNDING)


def _step(call: Call) -> Call:
    """Both passes, for the compilers."""
    scores = dataclasses.replace(_training(call), operator=lambda **x: jaxops.block_indexer(**x)[0])
    return with_gradient(scores)


def _drawn_options(d: Draw) -> dict[str, object]:
    return dict(block_size=d.of((1, 4, 24, 64, 128, 256)), top_k=d.slots, keep_last=d.of((0, 1)))


def _drawn_forward(d: Draw) -> Call:
    q, k, _ = indexer.drawn_operands(d, d.of((d.dtype, d.stored)), d.stored).values()
    return Call(jaxops.block_indexer, dict(q=q, k=k, **_drawn_options(d)))


def _drawn_backward(d: Draw) -> Call:
    q, k, _ = indexer.drawn_operands(d).values()
    return _step(Call(jaxops.block_indexer, dict(q=q, k=k, **_drawn_options(d))))


def _drawn_paged(d: Draw) -> Call:
    q, *_ = indexer.drawn_operands(d, d.of((d.dtype, d.stored))).values()
    return Call(
        jaxops.paged_block_indexer, dict(q=q, k_pages=d.pages(1, d.dim), **d.paged, **_drawn_options(d))
    )


def _timed_contiguous(platform: str) -> Timed:
    tokens, dtype = (16, F32) if platform == "cpu" else (128, BF16)
    return {f"blocks/forward-{tokens}K": (bench.forward, forward(1, tokens * K, tokens * K, dtype=dtype))}


def _timed_paged(platform: str) -> Timed:
    full = paged([128 * K] * 32, 1)
    return {
        "blocks/decode-128K": (bench.decode, full),
        "blocks/decode-16K-of-128K": (bench.decode, full.passing(lengths=given([16 * K] * 32))),
    }


_OPTIONS = dict(block_size=8, top_k=3, keep_last=1)

BLOCK_INDEXER = Cases(
    "block_indexer",
    examples=[
        Example(
            jaxops.block_indexer,
            dict(q=Labelled("BTGD"), k=Labelled("BSD"), **MASKS, **_OPTIONS),
            "BTGK BTGK",
            derivative="reverse",
        )
    ],
    checked={
        "plain": _training(forward(1, 64, 1024, top_k=4)),
        "odd": highest(_training(forward(3, 11, 83, 3, 20, F32, block_size=6, top_k=7))),
        "long": forward(1, 4300, 2200, 2, 32, block_size=32, causal=False),
    },
    compiled={"blocks-forward-128K": forward(1, 128 * K, 128 * K)},
    compiled_odd={"blocks-odd-83-tokens": highest(forward(3, 83, 83, 3, 20, F32, block_size=6, top_k=7))},
    drawn=_drawn_forward,
    timed=_timed_contiguous,
)

BLOCK_INDEXER_GRAD = Cases(
    "block_indexer_grad",
    compiled={"blocks-training-32K": _step(forward(1, 32 * K, 32 * K))},
    drawn=_drawn_backward,
)

PAGED_BLOCK_INDEXER = Cases(
    "paged_block_indexer",
    examples=[
        Example(
            jaxops.paged_block_indexer,
            dict(
                q=Labelled("BTGD"),
                k_pages=Labelled("LP1pD"),
                **PAGED,
                k_scale=Labelled("LPp", 1, 3),
                **_OPTIONS,
            ),
            "BTGK BTGK",
        )
    ],
    checked={
        "plain": paged([3000, 129], 1),
        "odd": paged([83, 3, 41], 3, 3, 5, 20, block_size=6, top_k=7),
        "long-fp8": paged([140_000, 3000], 2, page_size=32, stored=FP8),
        "packed": indexer.packed(paged([900, 1, 280, 5], 1, block_size=16), (17, 1, 70, 0)),
    },
    compiled={"blocks-decode": dataclasses.replace(paged([128 * K] * 32, 1, pooled=True), scratch=64 * MIB)},
    compiled_odd={"blocks-decode-fp8": paged([128 * K] * 8, 1, page_size=32, stored=FP8, pooled=True)},
    drawn=_drawn_paged,
    timed=_timed_paged,
)
