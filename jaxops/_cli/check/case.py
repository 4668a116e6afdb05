"""What a case of the check is made of."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import Input
from jaxops._dispatch.operator import Name


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable[..., object]
    inputs: tuple[Input, ...]
    tolerance: float = 0.0
    """On the error of a row of any result, relative to that row's norm or, if it is larger, the mean one."""
    differentiated: int = 0
    """The gradients of this many leading inputs are results too."""
    precision: str | None = None
    repeatable: bool = True
    donated: bool = False
    """Whether the program may write over its inputs."""
    baseline: Name = "reference"
    jitted: bool = True
    """False if `fn` compiles its own steps."""

    @classmethod
    def of(cls, call: Call) -> "Case":
        inputs = tuple(x for x in call.inputs.values() if isinstance(x, Input))
        return cls(
            call,
            inputs,
            call.tolerance,
            call.differentiated,
            precision="highest" if call.highest else None,
            repeatable=call.arguments.get("deterministic", True),
        )

    def __call__(self, *arrays: Array) -> object:
        """Returns the results, and their gradients if any input has one."""
        if not self.differentiated:
            return self.fn(*arrays)

        def loss(*arrays: Array) -> tuple[Array, object]:
            results = self.fn(*arrays)
            floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
            return functools.reduce(jnp.add, map(_weighted_sum, floats)), results

        gradients, results = jax.grad(loss, range(self.differentiated), has_aux=True)(*arrays)
        return results, gradients


def _weighted_sum(x: Array) -> Array:
    """Gives each finite element a cotangent that differs from its neighbours', and is exact in 16 bits."""
    weights = (jnp.arange(x.size, dtype=jnp.int32) % 7 - 2).reshape(x.shape).astype(jnp.float32) / 4
    return jnp.where(jnp.isfinite(x), x.astype(jnp.float32) * weights, 0).sum()
