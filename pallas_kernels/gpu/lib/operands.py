"""How inputs of any float type become wgmma operands, and their products."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.scaling import is_fp8
from jaxops.pallas_kernels.gpu.lib.tiles import Ref


def product_terms(a: int, b: int) -> list[tuple[int, int]]:
    """Returns the pairs of terms that matter in a product of `a` terms and `b` terms, smallest first."""
    return [(i, j) for i in reversed(range(a)) for j in reversed(range(b)) if i + j < max(a, b)]


def multiply(a: list[Ref], b: list[Ref], onto: Array | None = None) -> Array:
    """Returns `onto + sum(a) @ sum(b)` by wgmma, without the products that are too small to matter."""

    def add(accumulator: Ref) -> None:
        for i, j in product_terms(len(a), len(b)):
            plgpu.wgmma(accumulator, a[i], b[j])

    def from_zero(accumulator: Ref) -> Array:
        add(accumulator)
        return accumulator[...]

    if onto is None:
        return pl.run_scoped(from_zero, plgpu.ACC((a[0].shape[0], b[0].shape[1]), jnp.float32))
    return pl.run_state(add)(plgpu.ACC.init(onto))


def terms_of(ref: Ref, columns: slice | pl.Slice = slice(None), transposed: bool = False) -> list[Ref]:
    """Turns a `[terms, rows, lanes]` buffer in shared memory into an operand of `multiply`."""
    terms = [
        ref.at[term] if columns == slice(None) else ref.at[term, :, columns] for term in range(ref.shape[0])
    ]
    return [x.transpose((1, 0)) for x in terms] if transposed else terms


@dataclasses.dataclass(frozen=True)
class Operands:
    """The 16-bit type in which a kernel multiplies, and how many terms of it each input takes.

    wgmma transposes only 16-bit values, and would round float32 to tf32. So everything is multiplied in one
    16-bit type, and a wider value is a sum of terms of that type: two keep 16 bits, and three keep all 24.
    """

    dtype: np.dtype[Any]
    q_terms: int
    kv_terms: int
    staged: bool
    """Whether pages need converting, and so land in a ring of their own first."""

    @classmethod
    def of(
        cls, q: np.dtype[Any], k: np.dtype[Any], v: np.dtype[Any], allow_float16: bool = True
    ) -> "Operands":
        half = allow_float16 and q == jnp.float16 and all(t == q or is_fp8(t) for t in (k, v))
        dtype = jnp.dtype(jnp.float16 if half else jnp.bfloat16)
        exact = jax.config.jax_default_matmul_precision in ("highest", "float32", "F32_F32_F32")

        def terms(t: np.dtype[Any]) -> int:
            return 1 if t == dtype or is_fp8(t) else 3 if t == jnp.float32 and exact else 2

        return cls(dtype, terms(q), max(terms(k), terms(v)), staged=not k == v == dtype)

    @property
    def products(self) -> list[tuple[int, int]]:
        return product_terms(self.q_terms, self.kv_terms)

    def split(self, x: Array, terms: int) -> list[Array]:
        """Splits `x` into `terms` operands that add up to it, the largest first."""
        if terms == 1:
            # fp8 converts directly only to float16.
            return [(x if self.dtype == jnp.float16 else x.astype(jnp.float32)).astype(self.dtype)]
        head = x.astype(jnp.float32).astype(self.dtype)
        return [head, *self.split(x.astype(jnp.float32) - head.astype(jnp.float32), terms - 1)]

    def split_outside_kernel(self, q: Array, count: int | None = None) -> list[Array]:
        """Does `split` in XLA, which may drop a cast to bfloat16 and back, but not `reduce_precision`."""
        terms = []
        for _ in range((count or self.q_terms) - 1):
            terms.append(jax.lax.reduce_precision(q.astype(jnp.float32), exponent_bits=8, mantissa_bits=7))
            q = q.astype(jnp.float32) - terms[-1]
        return [x.astype(self.dtype) for x in (*terms, q)]
