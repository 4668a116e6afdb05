"""Runs an operator's body as one jitted function, under one derivative rule for all implementations."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxops._core.pool import Pool
from jaxops._core.scaled_rows import is_code
from jaxops._core.scaling import is_fp8
from jaxops._dispatch.plan import Plan
from jaxops._parallel.sharding import mesh_of


@functools.partial(jax.jit, static_argnums=(0, 1, 2), static_argnames="differentiable")
def call(
    body: Callable[..., Any],
    plan: Plan[Any, Any],
    options: Hashable,
    *arrays: Any,
    differentiable: bool = True,
) -> Any:
    """`body(plan, options, *arrays)`, whose derivative is that of the reference."""

    def run(*arrays: Any, plan: Plan[Any, Any] = plan) -> Any:
        with jax.named_scope(plan.operator.name), mesh_of(arrays):
            return body(plan, options, *arrays)

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        if not differentiable:
            raise TypeError(
                f"{plan.operator.name} is for inference and has no derivative; "
                "train with jaxops.range_attention, or put its inputs under jax.lax.stop_gradient"
            )
        out = wrapped(*primals)
        for x in jax.tree.leaves((primals, out), is_leaf=lambda x: isinstance(x, Pool)):
            if is_fp8(x.dtype) or (isinstance(x, Pool) and is_code(x.dtype)):
                raise TypeError(f"{plan.operator.name} cannot be differentiated through {x.dtype} values")
        reference = functools.partial(run, plan=plan.as_reference)
        return out, jax.jvp(reference, primals, tangents)[1]

    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))
    wrapped.defjvp(derivative)
    return wrapped(*arrays)
