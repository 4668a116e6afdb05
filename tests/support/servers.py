"""A step of a server, with padding that holds anything, and what the servers' call must make of it."""

import dataclasses

import numpy as np

from jaxops import compat
from tests.support import oracle
from tests.support.attention_checks import TOLERANCE
from tests.support.oracle import BF16, f64, normal


def fused(k, v):
    """`[tokens, G, D]` keys and values as the pool holds them."""
    tokens, heads, dim = k.shape
    packing = 4 // k.dtype.itemsize
    rows = np.zeros((tokens, -(-2 * heads // packing) * packing, -(-dim // 128) * 128), k.dtype)
    rows[:, 0 : 2 * heads : 2, :dim], rows[:, 1 : 2 * heads : 2, :dim] = k, v
    return rows.reshape(tokens, rows.shape[1] // packing, packing, rows.shape[-1])


@dataclasses.dataclass
class Step:
    """Two sequences of padding follow the live ones, and three rows. Slots with no token are NaN."""

    lengths: list
    counts: list
    heads: tuple = (4, 2)
    page_size: int = 16
    dim: int = 64
    dtype: type = BF16
    stored: type | None = None

    def __post_init__(self):
        stored, size = self.stored or self.dtype, self.page_size
        self.q = [normal((0, b), (n, self.heads[0], self.dim), self.dtype) for b, n in enumerate(self.counts)]
        self.k, self.v = (
            [normal((seed, b), (n, self.heads[1], self.dim), stored) for b, n in enumerate(self.lengths)]
            for seed in (1, 2)
        )
        needed = [-(-n // size) for n in self.lengths]
        ids = iter(np.random.default_rng(0).permutation(sum(needed) + 1))
        self.table = np.resize(np.int32([2**31 - 1, -7, 0, 10**6]), (len(needed) + 2, max(needed) + 1))
        self.before = np.full((sum(needed) + 1, size, *fused(self.k[0], self.v[0]).shape[1:]), np.nan, stored)
        self.after = self.before.copy()
        for b, (length, count) in enumerate(zip(self.lengths, self.counts, strict=True)):
            self.table[b, : needed[b]] = [next(ids) for _ in range(needed[b])]
            position, rows = np.arange(length), fused(self.k[b], self.v[b])
            page, slot, old = self.table[b, position // size], position % size, length - count
            self.after[page, slot] = rows
            self.before[page[:old], slot[:old]] = rows[:old]

    @property
    def arguments(self):
        def packed(parts):
            new = [x[len(x) - count :] for x, count in zip(parts, self.counts, strict=True)]
            return np.concatenate([*new, np.full((3, *new[0].shape[1:]), np.nan, new[0].dtype)])

        return dict(
            queries=packed(self.q),
            keys=packed(self.k),
            values=packed(self.v),
            kv_cache=self.before,
            kv_lens=np.int32([*self.lengths, 2, -(2**31)]),
            page_indices=self.table.ravel(),
            cu_q_lens=np.int32([0, *np.cumsum(self.counts), sum(self.counts) + 2, -5]),
            distribution=np.int32([-3, 99, len(self.lengths)]),
        )

    def expected(
        self, use_causal_mask=True, sliding_window=None, sm_scale=1, k_scale=1, v_scale=1, soft_cap=None
    ):
        rows = []
        for q, k, v in zip(self.q, self.k, self.v, strict=True):
            for i, query in enumerate(q):
                end = len(k) - len(q) + i + 1 if use_causal_mask else len(k)
                seen = slice(max(end - (sliding_window or end), 0), end)
                real = (
                    f64(x[seen]) * np.reshape(scale, (-1, 1)) for x, scale in ((k, k_scale), (v, v_scale))
                )
                rows.append(oracle.attend(query, *real, scale=sm_scale, soft_cap=soft_cap)[0])
        return np.array([*rows, *np.zeros((3, *rows[0].shape))])

    def assert_gives(self, out, pool, **options):
        assert (out.dtype, pool.dtype, pool.shape) == (self.dtype, self.after.dtype, self.after.shape)
        tolerance = TOLERANCE[self.dtype]
        np.testing.assert_allclose(f64(out), self.expected(**options), tolerance, tolerance, equal_nan=False)
        oracle.assert_same(pool, self.after)

    def check(self, **options):
        options = {"sm_scale": self.dim**-0.5} | options
        self.assert_gives(*compat.ragged_paged_attention(**self.arguments, **options), **options)
