"""`top_k`: the exact best entries of each row.

The kernels search for the last winner's value, and do not sort the row. Alabi et al. compare such methods in
"Fast k-selection algorithms for graphics processing units" (2012).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.top_k import Selection, TopKArgs, TopKSpec
from jaxops._dispatch import checks
from jaxops._dispatch.choice import choose
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.operator import LazyKernel, Operator
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation
from jaxops._parallel.sharding import mesh_of
from jaxops._xla import top_k as xla
from jaxops.reference import _operators as reference

TOP_K = Operator(
    "top_k",
    spec=TopKSpec,
    reference=reference.top_k,
    xla=xla.top_k,
    gpu=LazyKernel("top_k.top_k:top_k", config="Config"),
    tpu=LazyKernel("top_k.top_k:top_k"),
    cpu=LazyKernel("selection:top_k", support="top_k_support"),
)
_Plan = Plan[TopKArgs, tuple[Array, Array]]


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
        implementation: `"gpu"`, `"tpu"`, `"cpu"`, `"xla"`, `"reference"`, or None to choose by device.

    Returns:
        The values, `[..., k]` in the type of `x`, and their int32 indices.

    Examples:
        >>> values, indices = jaxops.top_k(jnp.array([1.0, 5.0, 5.0, 2.0]), 3)
        >>> values.tolist(), indices.tolist()
        ([5.0, 5.0, 2.0], [1, 2, 3])
    """
    values = checks.as_floats("x", x)
    if values.ndim == 0:
        raise ValueError("x has shape (); expected [..., N], with the entries to choose from last")
    selection = Selection(checks.as_static_int("k", k, 0), checks.as_flag("sorted", sorted))
    plan = choose(TOP_K, implementation, values, TopKSpec(values.dtype, values.shape[-1], selection))
    return _jitted(plan, selection, values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _select(plan: _Plan, selection: Selection, x: Array) -> tuple[Array, Array]:
    shape = (*x.shape[:-1], selection.k)
    if 0 in (x.size, selection.k):
        return jnp.full(shape, -jnp.inf, x.dtype), jnp.full(shape, -1, jnp.int32)

    def select_rows(args: TopKArgs) -> tuple[Array, Array]:
        values, indices = plan.run_on_one_device(args.replace(x=args.x.reshape(-1, args.x.shape[-1])))
        shard_shape = (*args.x.shape[:-1], selection.k)
        return values.reshape(shard_shape), indices.reshape(shard_shape)

    with jax.named_scope(plan.operator.name), mesh_of(x):
        return plan.run(TopKArgs(x, selection), select_rows)


@_select.defjvp
def _derivative(plan: _Plan, selection: Selection, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    values, indices = _select(plan, selection, *primals)

    def selected(x: Array) -> tuple[Array, Array]:
        return jnp.where(indices >= 0, jnp.take_along_axis(x, indices, -1), 0) if x.size else values, indices

    with mesh_of(values):
        return (values, indices), jax.jvp(selected, primals, tangents)[1]


_jitted = jax.jit(_select, static_argnums=(0, 1))
