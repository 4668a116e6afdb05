"""The calls of `top_k`."""

import dataclasses

import jax
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import indexer as bench
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.draw import KEY_COUNTS, Draw
from jaxops._cli.cases.example import Example, Labelled
from jaxops._cli.cases.inputs import BF16, F16, F32, MIB, K, normal
from jaxops._cli.cases.record import Cases


def top_k(rows: int, width: int, k: int, dtype: DTypeLike = F32, **options: object) -> Call:
    # On the device `normal` draws in bfloat16, which would fill a long row with ties.
    x = dataclasses.replace(normal(dtype, rows, width), device_values=jax.random.normal)
    # The scratch holds the winners of a row's parts, or a copy of the row in the kernel's tiles.
    return Call(jaxops.top_k, dict(x=x, k=k, **options), scratch=MIB + 2 * 4 * x.size)


def _drawn(d: Draw) -> Call:
    return Call(jaxops.top_k, dict(x=d.per_query(d.of((*KEY_COUNTS, 140_000))), k=d.slots, sorted=d.flag()))


_PUBLISHED = top_k(64, 64 * K, 2048)

TOP_K = Cases(
    "top_k",
    examples=[Example(jaxops.top_k, dict(x=Labelled("BTS"), k=3), "BTK BTK", "BT")],
    checked={
        "plain": top_k(8, 4096, 128),
        "odd": top_k(3, 2501, 77, BF16, sorted=False),
        "long": top_k(3, 300_007, 2048),
    },
    compiled={
        "top_k-64x64K": _PUBLISHED,
        "top_k-1x1M": top_k(1, K * K, 2048, BF16, sorted=False),
        "top_k-k8192": top_k(1024, 64 * K, 8192),
    },
    compiled_odd={"top_k-odd-vocabulary": top_k(3, 50257, 50)},
    compiled_for_gpu={"top_k-odd-short": top_k(5, 7, 9, F16)},
    drawn=_drawn,
    timed=lambda platform: {"top_k/64x64K": (bench.top_k, _PUBLISHED)},
)
