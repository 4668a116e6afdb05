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


def product_terms(a: int, b: int) -> list[tuple[int, int]]:
    """The pairs that matter in a product of `a` terms and `b` terms, smallest first."""
    return [(i, j) for i in reversed(range(a)) for j in reversed(range(b)) if i + j < max(a, b)]


def multiply(a: list[Any], b: list[Any], onto: Array | None = None) -> Array:
    """The product of two sums of terms, without the parts that are too small to matter."""

    def add(total: Any) -> None:
        for i, j in product_terms(len(a), len(b)):
            plgpu.wgmma(total, a[i], b[j])

    def from_zero(total: Any) -> Array:
        add(total)
        return total[...]

    if onto is None:
        return pl.run_scoped(from_zero, plgpu.ACC((a[0].shape[0], b[0].shape[1]), jnp.float32))
    return pl.run_state(add)(plgpu.ACC.init(onto))


def terms_of(ref: Any, columns: Any = slice(None), transposed: bool = False) -> list[Any]:
    """Shared memory, `[terms, rows, lanes]`, as an operand of `multiply`."""
    terms = [
        ref.at[term] if columns == slice(None) else ref.at[term, :, columns] for term in range(ref.shape[0])
    ]
    return [x.transpose((1, 0)) for x in terms] if transposed else terms


@dataclasses.dataclass(frozen=True)
class Operands:
    """wgmma transposes only 16-bit values, and would round float32 to tf32. So everything is multiplied in
    one 16-bit type, and a wider value is a sum of terms of that type: two keep 16 bits, three all 24.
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
        """`x` as a sum of `terms` operands."""
        if terms == 1:
            # fp8 converts directly only to float16.
            return [(x if self.dtype == jnp.float16 else x.astype(jnp.float32)).astype(self.dtype)]
        head = x.astype(jnp.float32).astype(self.dtype)
        return [head, *self.split(x.astype(jnp.float32) - head.astype(jnp.float32), terms - 1)]

    def split_outside_kernel(self, q: Array, count: int | None = None) -> list[Array]:
        """`split` in jnp. XLA may drop a cast to bfloat16 and back, but not `reduce_precision`."""
        terms = []
        for _ in range((count or self.q_terms) - 1):
            terms.append(jax.lax.reduce_precision(q.astype(jnp.float32), exponent_bits=8, mantissa_bits=7))
            q = q.astype(jnp.float32) - terms[-1]
        return [x.astype(self.dtype) for x in (*terms, q)]
