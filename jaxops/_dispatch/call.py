"""Runs an operator's body as one jitted function, under one derivative rule for all implementations."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import jax

from jaxops._core.pool import Pool
from jaxops._core.scaling import is_fp8
from jaxops._dispatch.choice import Decision, Implementation, Plan, decide
from jaxops._parallel.sharding import mesh_of


@functools.partial(jax.jit, static_argnums=(0, 1, 2), static_argnames="differentiable")
def call(
    body: Callable[..., Any], plan: Plan, options: Hashable, *arrays: Any, differentiable: bool = True
) -> Any:
    """`body(plan, options, *arrays)`, whose derivative is that of the reference."""

    def run(*arrays: Any, plan: Plan = plan) -> Any:
        with jax.named_scope(plan.operator), mesh_of(arrays):
            return body(plan, options, *arrays)

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        if not differentiable:
            raise TypeError(
                f"{plan.operator} is for inference and has no derivative; "
                "train with jax.nn.dot_product_attention, or put its inputs under jax.lax.stop_gradient"
            )
        out = wrapped(*primals)
        for x in jax.tree.leaves((primals, out), is_leaf=lambda x: isinstance(x, Pool)):
            if is_fp8(x.dtype):
                raise TypeError(f"{plan.operator} cannot be differentiated through {x.dtype} values")
        formula = functools.partial(run, plan=plan.formula)
        return out, jax.jvp(formula, primals, tangents)[1]

    wrapped = jax.custom_jvp(lambda *arrays: run(*arrays))
    wrapped.defjvp(derivative)
    return wrapped(*arrays)


@dataclasses.dataclass(frozen=True)
class Backward:
    """What a backward rule keeps of its call, since it is traced after the caller's contexts have ended."""

    decision: Decision
    precision: str | None

    @classmethod
    def choose(cls, operator: str, implementation: Implementation | None, operands: Any, *facts: Any) -> Self:
        """As `choose`, except that a refusal is raised only if the call is differentiated."""
        return cls(
            decide(operator, implementation, operands, *facts), jax.config.jax_default_matmul_precision
        )

    @contextlib.contextmanager
    def resumed(self) -> Iterator[Plan]:
        with jax.default_matmul_precision(self.precision):
            yield self.decision.act()
