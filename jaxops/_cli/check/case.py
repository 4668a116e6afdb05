"""What a case of the check is made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Input:
    """An argument. Its values are drawn on the host, and only when the case runs."""

    shape: Shape
    dtype: DTypeLike
    values: Callable[[np.random.Generator, Shape], ArrayLike]

    def draw(self, rng: np.random.Generator) -> NDArray[Any]:
        return np.asarray(self.values(rng, self.shape)).astype(self.dtype)

    def stacked(self, count: int) -> "Input":
        return Input((count, *self.shape), self.dtype, lambda rng, _: [self.draw(rng) for _ in range(count)])


def normal(dtype: DTypeLike, *shape: int, scale: float = 1) -> Input:
    return Input(shape, dtype, lambda rng, shape: scale * rng.standard_normal(shape, np.float32))


def on_grid(dtype: DTypeLike, *shape: int) -> Input:
    """Quarters from -1 to 1. Their sums and products are exact, so near ties cannot fall either way."""
    return Input(shape, dtype, lambda rng, shape: rng.integers(-4, 5, shape, np.int8) / np.float32(4))


def integers(low: int, high: int, *shape: int) -> Input:
    return Input(shape, jnp.int32, lambda rng, shape: rng.integers(low, high, shape, np.int32))


def given(*values: int) -> Input:
    return Input((len(values),), jnp.int32, lambda *_: values)


def page_table(sequences: int, pages_each: int) -> Input:
    """Every page of a pool of `sequences * pages_each`, shuffled."""
    return Input(
        (sequences, pages_each), jnp.int32, lambda rng, shape: rng.permutation(np.prod(shape)).reshape(shape)
    )


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable[..., Any]
    inputs: tuple[Input, ...]
    tolerance: float = 0.0
    """On the error of a row of any result, relative to that row's norm or, if it is larger, the mean one."""
    differentiated: int = 0
    """The gradients of this many leading inputs are results too."""
    precision: str | None = None
    repeatable: bool = True
    donated: bool = False
    """Whether the program may write over its inputs."""
    baseline: str = "reference"
    jitted: bool = True
    """False if `fn` compiles its own steps."""

    def __call__(self, *arrays: Array) -> Any:
        """The results and the gradients."""
        if not self.differentiated:
            return self.fn(*arrays)

        def loss(*arrays: Array) -> tuple[Array, Any]:
            results = self.fn(*arrays)
            floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
            return functools.reduce(jnp.add, map(_weighted_sum, floats)), results

        gradients, results = jax.grad(loss, range(self.differentiated), has_aux=True)(*arrays)
        return results, gradients


def _weighted_sum(x: Array) -> Array:
    """Gives each finite element a cotangent that differs from its neighbours', and is exact in 16 bits."""
    weights = (jnp.arange(x.size, dtype=jnp.int32) % 7 - 2).reshape(x.shape).astype(jnp.float32) / 4
    return jnp.where(jnp.isfinite(x), x.astype(jnp.float32) * weights, 0).sum()
