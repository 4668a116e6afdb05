"""The calls of `range_attention`."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import range_attention as bench
from jaxops._cli.cases.call import Call, highest
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import ATTENTION, MASKS, SCALE, Example, Labelled
from jaxops._cli.cases.inputs import BF16, F32, K, given
from jaxops._cli.cases.record import Cases, Timed
from jaxops._cli.cases.sparse import LATENT, Heads

GROUPED = Heads(32, 8, 128)
SHARED = Heads(64, 1, 512, 512, latent=True)  # DeepSeek-V4's form.


def attention(
    batch: int,
    queries: int,
    keys: int,
    heads: Heads,
    dtype: DTypeLike = BF16,
    sinks: bool = True,
    **options: object,
) -> Call:
    return heads.attention(jaxops.range_attention, dtype, batch, queries, keys, sinks).passing(**options)


def with_backward(forward: Call) -> Call:
    """Adds the backward pass to a call of `attention`. Its results are their own cotangents."""

    def both(**inputs: Array) -> object:
        arrays = list(inputs.values())
        floats, others = arrays[: forward.differentiated], arrays[forward.differentiated :]
        results, pull_back = jax.vjp(lambda *floats: forward(*floats, *others), *floats)
        return results, pull_back(results)

    return Call(both, forward.inputs, scratch=forward.scratch)


def _documents(*lengths: int) -> tuple[np.ndarray, np.ndarray]:
    """The `key_range` of documents that are packed into one sequence."""
    ends = np.cumsum(lengths)
    return np.repeat(ends - lengths, lengths), np.repeat(ends, lengths)


def _drawn(d: Draw) -> Call:
    call = Call(
        jaxops.range_attention, dict(d.attention(), window=d.of((None, 100)), soft_cap=d.of((None, 9.0)))
    )
    return dataclasses.replace(call, differentiated=len(call.inputs))


def _timed(platform: str) -> Timed:
    if platform == "cpu":
        calls = {
            "causal-4K": attention(1, 4 * K, 4 * K, Heads(8, 2, 64), F32, sinks=False),
            "causal-1K-d128": attention(1, K, K, Heads(32, 8, 128), F32, sinks=False),
        }
    else:
        calls = {
            "causal-8K": attention(1, 8 * K, 8 * K, GROUPED, sinks=False),
            "causal-4x4K-d64": attention(4, 4 * K, 4 * K, Heads(32, 32, 64), sinks=False),
            "window-32K": attention(1, 32 * K, 32 * K, GROUPED, sinks=False, window=K),
            "compressed-32K": attention(1, 32 * K, 256, SHARED, sinks=False, compression=128),
            "latent-4K": attention(1, 4 * K, 4 * K, LATENT, sinks=False),
        }
    plain = next(iter(calls))
    rows = [*(("range", name) for name in calls), ("drop-in", plain)]
    return {
        f"{family}/{way}-{name}": (
            functools.partial(bench.attention, training=way == "training", drop_in=family == "drop-in"),
            calls[name],
        )
        for family, name in rows
        for way in ("forward", "training")
    }


_SMALL = dict(ATTENTION, **MASKS, v=Labelled("BSGD"), scale=SCALE, return_lse=True)
RANGE_ATTENTION = Cases(
    "range_attention",
    examples=[Example(jaxops.range_attention, _SMALL, "BTHD BTH", derivative="reverse")],
    checked={
        "plain": attention(1, 384, 384, Heads(4, 2, 64)),
        "odd": highest(attention(3, 70, 83, Heads(9, 3, 20, 7), F32, k_lengths=given([83, 5, 71]))),
        "latent": attention(1, 70, 700, LATENT),
        "compressed": attention(
            2,
            600,
            150,
            Heads(8, 1, 512, 512, True),
            compression=4,
            q_positions=given(np.r_[300:600, :300]),
        ),
        "window-atomic": attention(2, 1100, 1100, Heads(8, 2, 128), window=200, deterministic=False),
        "soft-cap": attention(1, 300, 300, Heads(4, 2, 256), soft_cap=2.0),
        "long": attention(1, 2500, 2500, Heads(2, 2, 128), key_range=_documents(1300, 1, 99, 1100)),
    },
    compiled={
        "range-grouped-32K": with_backward(attention(1, 32 * K, 32 * K, GROUPED)),
        "range-latent-8K": with_backward(attention(1, 8 * K, 8 * K, LATENT)),
        "range-compressed-32K": with_backward(attention(1, 32 * K, 256, SHARED, compression=128)),
    },
    compiled_odd={
        "range-odd-83-tokens": with_backward(attention(3, 83, 83, Heads(9, 3, 20, 7), F32, window=9)),
        "range-odd-soft-cap": with_backward(attention(1, 4 * K, 4 * K, GROUPED, soft_cap=50.0)),
        "range-odd-soft-cap-d256": with_backward(
            attention(1, 4 * K, 4 * K, Heads(16, 8, 256), soft_cap=50.0)
        ),
    },
    drawn=_drawn,
    timed=_timed,
)
