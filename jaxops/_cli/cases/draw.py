"""Sizes and types on both sides of the kernels' limits, from which an operator's record draws a call."""

import random

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._cli.cases.inputs import BF16, F16, F32, FP8, Input, normal, page_table

WIDE = (BF16, BF16, F32, F16)
STORED = (BF16, F32, F16, FP8, FP8, jnp.float8_e5m2)
DIMS = (1, 7, 20, 32, 64, 80, 96, 128, 160, 192, 256, 264, 320, 384, 512, 576, 640, 1024)
RATIOS = (1, 2, 3, 4, 8, 16, 24, 64, 72, 128, 200)
PAGE_SIZES = (1, 5, 8, 16, 24, 32, 64, 96, 128, 256, 384)
QUERY_COUNTS = (1, 1, 2, 3, 17, 64, 130, 1024, 4500)
KEY_COUNTS = (1, 3, 83, 128, 1000, 4096, 20000)
SLOT_COUNTS = (1, 7, 64, 100, 512, 2048, 5000)


class Draw:
    """A drawn call is only lowered, so of its inputs only the shapes and the types matter."""

    def __init__(self, seed: str) -> None:
        self.of = random.Random(seed).choice
        self.batch, self.queries, self.keys = self.of((1, 2, 5)), self.of(QUERY_COUNTS), self.of(KEY_COUNTS)
        self.groups, self.slots = self.of((1, 1, 2, 3, 8)), self.of(SLOT_COUNTS)
        self.dim = self.of(self.of((DIMS, DIMS[DIMS.index(256) :])))  # Most limits lie among the wide ones.
        self.heads, self.page_size = self.groups * self.of(RATIOS), self.of(PAGE_SIZES)
        self.value_dim = self.of((self.dim, self.of(DIMS), min(self.dim, 128)))
        self.dtype = self.of(WIDE)
        self.key_type = self.of((self.dtype, self.of(WIDE)))
        self.stored = self.of((self.dtype, self.of(STORED)))
        self.table, self.lengths = (
            page_table([self.keys] * self.batch, self.page_size),
            normal(jnp.int32, self.batch),
        )
        self.paged = dict(page_table=self.table, lengths=self.lengths)
        self.indices = self.per_query(self.slots, dtype=jnp.int32)

    def flag(self) -> bool:
        return self.of((False, True))

    def per_query(self, *shape: int, dtype: DTypeLike | None = None) -> Input:
        return normal(dtype or self.dtype, self.batch, self.queries, *shape)

    def per_key(self, *shape: int, dtype: DTypeLike | None = None) -> Input:
        return normal(dtype or self.key_type, self.batch, self.keys, *shape)

    def pages(self, heads: int, dim: int) -> Input:
        return normal(self.stored, self.table.size, heads, self.page_size, dim)

    def attention(self, paged: bool = False) -> dict[str, Input | int]:
        """An attention's queries, keys and values. Some draws take the values from the keys."""
        is_latent = self.value_dim <= self.dim and self.flag()
        stored, suffix = (self.pages, "_pages") if paged else (self.per_key, "")
        return {
            "q": self.per_query(self.heads, self.dim),
            f"k{suffix}": stored(self.groups, self.dim),
            f"v{suffix}": self.value_dim if is_latent else stored(self.groups, self.value_dim),
        }
