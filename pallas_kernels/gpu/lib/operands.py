"""How inputs of any float type become operands of the tensor cores, and their products.

This is where a portable kernel differs from Hopper's: it multiplies with `mma`, from registers, where that
uses wgmma, which reads shared memory by itself.
"""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.scaling import is_fp8
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.lib.card import Card, card_for
from jaxops.pallas_kernels.gpu.lib.launch import load, threads_for
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, Ref, broadcast_along, widened, zeros


class Tile(NamedTuple):
    """A swizzled matrix in shared memory, as an operand."""

    ref: Ref
    transposed: bool = False
    columns: slice = slice(None)
    """A part that need not be whole swizzles, as a ref's must. Only `mma`'s right operand may have one."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.ref.shape[::-1] if self.transposed else self.ref.shape
        return rows, len(range(columns)[self.columns])

    @property
    def view(self) -> Ref:
        return self.ref.transpose((1, 0)) if self.transposed else self.ref


def terms_of(ref: Ref, columns: slice | pl.Slice = slice(None), transposed: bool = False) -> list[Tile]:
    """Turns a `[terms, rows, lanes]` buffer in shared memory into an operand of `Operands.multiply`."""
    if isinstance(columns, slice) and columns != slice(None) and (columns.start % 64 or columns.stop % 64):
        return [Tile(ref.at[term], transposed, columns) for term in range(ref.shape[0])]
    return [
        Tile(ref.at[term] if columns == slice(None) else ref.at[term, :, columns], transposed)
        for term in range(ref.shape[0])
    ]


def product_terms(a: int, b: int) -> list[tuple[int, int]]:
    """Returns the pairs of terms that matter in a product of `a` terms and `b` terms, smallest first."""
    return [(i, j) for i in reversed(range(a)) for j in reversed(range(b)) if i + j < max(a, b)]


@dataclasses.dataclass(frozen=True)
class Operands:
    """The 16-bit type in which a kernel multiplies, and how many terms of it each input takes.

    The tensor cores transpose only 16-bit values, and would round float32 to tf32. So everything is
    multiplied in one 16-bit type, and a wider value is a sum of terms of that type: two keep 16 bits, and
    three keep all 24.
    """

    card: Card
    threads: ModuleType
    dtype: np.dtype
    q_terms: int
    kv_terms: int
    staged: bool
    """Whether pages need converting, and so land in a ring of their own first."""
    fits_queries: bool = False
    """Whether bfloat16 queries become float16 in the kernel, through `fit_queries`."""
    scaled: bool = False
    """Whether the pages are a `ScaledTable`, whose codes become these operands where they land."""

    @classmethod
    def of(
        cls, target: Target, q: np.dtype, k: np.dtype, v: np.dtype, allow_float16: bool = True
    ) -> "Operands":
        half = allow_float16 and q == jnp.float16 and all(t == q or is_fp8(t) for t in (k, v))
        dtype = jnp.dtype(jnp.float16 if half else jnp.bfloat16)
        exact = jax.config.jax_default_matmul_precision in ("highest", "float32", "F32_F32_F32")

        def terms(t: np.dtype) -> int:
            return 1 if t == dtype or is_fp8(t) else 3 if t == jnp.float32 and exact else 2

        staged = not k == v == dtype
        return cls(card_for(target), threads_for(target), dtype, terms(q), max(terms(k), terms(v)), staged)

    @classmethod
    def of_codes(cls, target: Target, q: np.dtype) -> "Operands":
        """A code times its scale is a float32, which is rounded to bfloat16 if the queries are."""
        real = jnp.dtype(jnp.bfloat16 if q == jnp.bfloat16 else jnp.float32)
        return dataclasses.replace(cls.of(target, q, real, real), staged=False, scaled=True)

    def fitting(self, q: np.dtype, *pages: np.dtype) -> "Operands":
        """Multiplies fp8 pages in float16: one instruction converts a pair to it, and four to bfloat16."""
        if q != jnp.bfloat16 or not all(map(is_fp8, pages)):
            return self
        return dataclasses.replace(self, dtype=jnp.dtype(jnp.float16), fits_queries=True)

    def fit_queries(self, q: Ref) -> Array | float:
        """Turns the bfloat16 that was fetched into `q`, `[1, 64, lanes]`, into float16 if `fits_queries`.

        Each row is multiplied by the power of 2 that fills float16's range, so no bit that matters is lost.
        The result is what undoes that, in `PER_ROW`.
        """
        if not self.fits_queries:
            return 1.0
        width = math.gcd(q.shape[2], 64)

        def band(i: Array) -> Ref:
            return q.at[0, :, pl.ds(i * width, width)]

        def read(i: Array) -> Array:
            return lax.bitcast_convert_type(plgpu.load(band(i), layout=MATRIX), jnp.bfloat16).astype(
                jnp.float32
            )

        def power_of_2(biased: Array) -> Array:
            return lax.bitcast_convert_type(biased << 23, jnp.float32)

        bands = q.shape[2] // width
        largest = lax.fori_loop(
            0, bands, lambda i, x: jnp.maximum(x, jnp.abs(read(i)).max(axis=1)), zeros(64)
        )
        excess = jnp.clip(lax.bitcast_convert_type(largest, jnp.int32) >> 23, 15, 254) - (127 + 14)

        @pl.loop(0, bands)
        def _(i: Array) -> None:
            factor = broadcast_along(power_of_2(127 - excess), (64, width), 0)
            band(i)[...] = (read(i) * factor).astype(jnp.float16)

        self.commit()
        return power_of_2(127 + excess)

    @property
    def products(self) -> list[tuple[int, int]]:
        return product_terms(self.q_terms, self.kv_terms)

    @property
    def sums_apart(self) -> bool:
        """Whether each tile's product starts from zero, and ordinary additions make the running sum.

        The tensor cores round toward zero, so a sum that they keep shrinks by about 2^-24 with each
        instruction: by 2e-4 over 32K keys. Only inputs of several terms are precise enough to show that.
        """
        return max(self.q_terms, self.kv_terms) > 1

    def split(self, x: Array, terms: int) -> list[Array]:
        """Splits `x` into `terms` operands that add up to it, the largest first."""
        x = widened(x, self.card)
        if terms == 1:
            return [(x if self.dtype == jnp.float16 else x.astype(jnp.float32)).astype(self.dtype)]
        head = x.astype(jnp.float32).astype(self.dtype)
        return [head, *self.split(x.astype(jnp.float32) - head.astype(jnp.float32), terms - 1)]

    def split_outside_kernel(self, q: Array, count: int | None = None) -> list[Array]:
        """Does `split` in XLA, which may drop a cast to bfloat16 and back, but not `reduce_precision`."""
        if self.fits_queries:
            return [q]
        terms = []
        for _ in range((count or self.q_terms) - 1):
            terms.append(jax.lax.reduce_precision(q.astype(jnp.float32), exponent_bits=8, mantissa_bits=7))
            q = q.astype(jnp.float32) - terms[-1]
        return [x.astype(self.dtype) for x in (*terms, q)]

    def convert(self, raw: Ref, converted: Ref) -> None:
        """Splits `[32 * m, 64 * n]` keys, in plain shared memory, into a swizzled buffer of their terms."""
        layout = plgpu.Layout.SMEM_GMEM_COPY((32, 64), self.dtype, swizzle=128)

        @pl.loop(0, raw.shape[0] // 32)
        def _(band: Array) -> None:
            for first in range(0, raw.shape[1], 64):
                where = (pl.ds(band * 32, 32), pl.ds(first, 64))
                values = load(raw.at[where], layout)
                for term, part in enumerate(self.split(values, self.kv_terms)):
                    converted[(term, *where)] = part

    def commit(self) -> None:
        """Waits for the warpgroup. Then what it has written to shared memory may be multiplied."""
        if self.card.portable:
            self.threads.sync()
        else:
            plgpu.commit_smem()

    def wait_for_fetches(self, but_groups: int = 0) -> None:
        """Waits for every thread's fetches, but for its latest groups. Then they may be multiplied."""
        self.threads.wait_for_own_fetches(but_groups)
        self.commit()

    def multiply(self, a: Sequence[Tile | Array], b: Sequence[Tile], onto: Array | None = None) -> Array:
        """Returns `onto + sum(a) @ sum(b)`, without the products that are too small to matter."""
        if onto is not None and self.sums_apart:
            return onto + self.multiply(a, b)
        pairs = product_terms(len(a), len(b))
        shape = (a[0].shape[0], b[0].shape[1])
        if self.card.portable:
            total = zeros(*shape) if onto is None else onto
            for term in reversed(range(len(b))):  # Each is loaded once, for all the terms that it meets.
                total = self.threads.mma(total, [a[i] for i, j in pairs if j == term], b[term])
            return total

        def add(accumulator: Ref) -> None:
            for left, right in ((a[i], b[j]) for i, j in pairs):
                plgpu.wgmma(accumulator, left.view if isinstance(left, Tile) else left, right.view)

        def from_zero(accumulator: Ref) -> Array:
            add(accumulator)
            return accumulator[...]

        if onto is None:
            return pl.run_scoped(from_zero, plgpu.ACC(shape, jnp.float32))
        return pl.run_state(add)(plgpu.ACC.init(onto))
