"""Steps that the jnp implementations share."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import fixed_point
from jaxops._core.jax_internals import CPU_MULTIPLIES_BFLOAT16
from jaxops._core.pool import Pool
from jaxops._core.sizes import largest_divisor
from jaxops._core.target import Target


def product(equation: str, a: Array, b: Array, target: Target) -> Array:
    """Multiplies in a type that holds both operands exactly, and accumulates in float32."""
    wide = {x.dtype for x in (a, b) if x.dtype.itemsize > 1} or {jnp.dtype(jnp.bfloat16)}
    narrow = len(wide) == 1 and (CPU_MULTIPLIES_BFLOAT16 or target.platform != "cpu")
    dtype = wide.pop() if narrow else jnp.float32
    return jnp.einsum(equation, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def as_operand(x: Array, target: Target) -> Array:
    """A CPU multiplies float32 and bfloat16 well, and takes the rest faster if it is converted first."""
    native = x.dtype == jnp.bfloat16 and CPU_MULTIPLIES_BFLOAT16
    return x if native or target.platform != "cpu" else x.astype(jnp.float32)


def piece_of_page(most: int, *pools: Pool) -> int:
    """How many tokens to gather as one slice: a page, or a part of a large page."""
    page_size = pools[0].layout.page_size
    piece = largest_divisor(page_size, most)
    return page_size if piece < 16 or any(piece % pool.layout.fold for pool in pools) else piece


def gather_tokens(pool: Pool, layer: Array, page: Array, head: Array | int, offset: Array) -> Array:
    """`[..., D]`: one head of single tokens, for indices that broadcast to `[...]`."""
    layout = pool.layout
    rows = pool.data.at[layer, page, head, offset // layout.fold].get(mode="clip")
    tokens = layout.decode(rows[..., None, :])
    found = tokens[..., 0, :]
    for phase in range(1, layout.fold):
        found = jnp.where((offset % layout.fold == phase)[..., None], tokens[..., phase, :], found)
    return found


def add_rows(total: Array, index: Array, rows: Array, deterministic: bool, target: Target) -> Array:
    """`total.at[index].add(rows)`, for float32 `[n, D]` and `[..., D]`. An index of `n` is dropped."""
    index = index.reshape(-1)
    rows = rows.reshape(-1, total.shape[1])
    if deterministic and target.platform == "gpu":  # Elsewhere XLA adds in a fixed order.
        return total + fixed_point.scatter_add(index, rows, len(total))
    # This is the form that XLA rewrites a scatter to. Left to do that itself, it copies the rows on a CPU.
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return lax.scatter_add(total, index[:, None], rows[:, None], numbers, mode="drop")
