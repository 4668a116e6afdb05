"""The calls of `compat.ragged_paged_attention`. They are among the rows of `paged_attention`."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops import compat
from jaxops._cli.bench import servers as bench
from jaxops._cli.cases.call import ROUNDING, Call, highest
from jaxops._cli.cases.inputs import BF16, F32, FP8, Input, K, given, normal
from jaxops._cli.cases.record import Timed, timed_by
from jaxops._core.sizes import ceil_div, round_up


def step(
    lengths: Sequence[int],
    counts: Sequence[int] | None = None,
    heads: tuple[int, int] = (32, 8),
    page_size: int = 16,
    dim: int = 128,
    dtype: DTypeLike = BF16,
    stored: DTypeLike | None = None,
    **options: object,
) -> Call:
    """A step of `counts` rows, by default one for each sequence. Its pool has just the table's pages."""
    counts = counts or [1] * len(lengths)
    stored = stored or dtype
    pages = len(lengths) * ceil_div(max(lengths), page_size)
    packing = 4 // jnp.dtype(stored).itemsize
    pool = normal(stored, pages, page_size, ceil_div(2 * heads[1], packing), packing, round_up(dim, 128))
    rows = normal(stored, sum(counts), heads[1], dim)
    arguments = dict(
        kv_cache=pool,
        queries=normal(dtype, sum(counts), heads[0], dim),
        keys=rows,
        values=rows,
        kv_lens=given(lengths),
        page_indices=Input((pages,), jnp.int32, lambda rng, shape: rng.permutation(math.prod(shape))),
        cu_q_lens=given([0, *itertools.accumulate(counts)]),
        distribution=given(np.array([0, 0, len(lengths)])),
        sm_scale=dim**-0.5,
    )
    return Call(_pool_first, arguments | options, ROUNDING, scratch=pool.nbytes // 20, in_place=True)


def _pool_first(**arguments: object) -> object:
    out, pool = compat.ragged_paged_attention(**arguments)  # type: ignore[arg-type]
    return pool, out


CHECKED = {
    "servers": step([2100, 129, 700], [1, 70, 1], (8, 2)),
    "servers-pages-of-one": step([900, 5, 300], [1, 5, 17], (8, 2), 1, 64, sliding_window=200),
    "servers-fp8": step([700, 40], [1, 9], (9, 3), 64, stored=FP8, k_scale=0.5, v_scale=2.0),
    "servers-odd": highest(step([83, 3], [3, 3], (3, 1), 5, 20, F32, soft_cap=9.0)),
}
# The TPU kernels do not take these, so they are not among the operator's compiled rows.
LARGE = {
    "decode": step([8 * K] * 64),
    "pages-of-one": step([8 * K] * 64, page_size=1),
    "fp8": step([64 * K] * 64, heads=(8, 1), page_size=128, stored=FP8, k_scale=0.5),
    "mixed-d64": step([32 * K] * 32, [1] * 31 + [993], (16, 4), 64, 64),
}


def timed(platform: str) -> Timed:
    lengths = [4 * K] * 4 if platform == "cpu" else [8 * K] * 64
    rows = {
        "servers/decode-page16": step(lengths),
        "servers/decode-page128": step(lengths, page_size=128),
        "servers/decode-page1": step(lengths, page_size=1),
        "servers/decode-fp8": step(lengths, stored=FP8),
        "servers/decode-float32": step(lengths, dtype=F32),
        "servers/mixed": step(lengths, [1] * (len(lengths) - 1) + [256]),
    }
    return timed_by(bench.step, rows)
