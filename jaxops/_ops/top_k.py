"""`top_k`: the exact best entries of each row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.indexer import Selection
from jaxops._dispatch import checks
from jaxops._dispatch.choice import Implementation, Plan, choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._parallel.axes import anonymous
from jaxops._parallel.per_shard import spread_rows
from jaxops._parallel.sharding import mesh_of
from jaxops._xla import top_k as xla
from jaxops.reference import top_k as reference


@refuses_symbolic_sizes
def top_k(
    x: ArrayLike, k: int, *, sorted: bool = True, implementation: Implementation | None = None
) -> tuple[Array, Array]:
    """The `k` largest entries along the last axis, and where they are. Exact, and the same on every run.

    Equal values go to the lower index, -0 equals +0, and any NaN ranks first, so that it shows. The
    results are `k` wide even if the axis is shorter: the rest is `(-inf, -1)`.

    Args:
        x: `[..., N]`, float32, bfloat16 or float16.
        k: How many to select. Static.
        sorted: Best first. If False, the same entries in ascending index order, padding last.
        implementation: `"gpu"`, `"tpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        The values, `[..., k]` in the type of `x`, and their int32 indices.

    Example:
        >>> values, indices = jaxops.top_k(jnp.array([1.0, 5.0, 5.0, 2.0]), 3)
        >>> values.tolist(), indices.tolist()
        ([5.0, 5.0, 2.0], [1, 2, 3])
    """
    values = checks.as_floats("x", x)
    if values.ndim == 0:
        raise ValueError("x has shape (); expected [..., N], with the entries to choose from last")
    selection = Selection(checks.as_static_int("k", k, 0), checks.as_flag("sorted", sorted))
    plan = choose("top_k", implementation, values, values.dtype, values.shape[-1], selection)
    return _jitted(plan, selection, values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _select(plan: Plan, selection: Selection, x: Array) -> tuple[Array, Array]:
    shape = (*x.shape[:-1], selection.k)
    if 0 in (x.size, selection.k):
        return jnp.full(shape, -jnp.inf, x.dtype), jnp.full(shape, -1, jnp.int32)
    select = plan.resolve(
        functools.partial(xla.top_k, target=plan.target), lambda x, selection: reference.top_k(x, *selection)
    )

    def of_rows(x: Array) -> list[Array]:
        return [y.reshape(*x.shape[:-1], selection.k) for y in select(x.reshape(-1, x.shape[-1]), selection)]

    rows = "B" + anonymous(x.ndim - 1)
    with jax.named_scope(plan.operator), mesh_of(x):
        values, indices = spread_rows(plan, of_rows, (rows, rows), x=rows)(x)
    return values, indices


@_select.defjvp
def _derivative(plan: Plan, selection: Selection, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    values, indices = _select(plan, selection, *primals)

    def selected(x: Array) -> tuple[Array, Array]:
        return jnp.where(indices >= 0, jnp.take_along_axis(x, indices, -1), 0) if x.size else values, indices

    with mesh_of(values):
        return (values, indices), jax.jvp(selected, primals, tangents)[1]


_jitted = jax.jit(_select, static_argnums=(0, 1))
