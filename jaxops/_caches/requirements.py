"""Checks of values, which raise eagerly and go to `checkify` under `jit`."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jax_internals import checked
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete, mesh_of

Result = TypeVar("Result")


def require(ok: Array, message: str, **known: ArrayLike) -> Array:
    """Returns `ok`, for a traced caller to act on. An eager error lists the `known` too."""
    if not is_concrete(ok):
        return checked(ok, ok, message)
    if not np.asarray(ok).all():
        found = "".join(f"; {name} is {np.asarray(x).tolist()}" for name, x in known.items())
        raise ValueError(message + found)
    return ok


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Verdict:
    ok: Array
    known: collections.OrderedDict[str, Array]
    message: str = dataclasses.field(metadata={"static": True})


class Requirements:
    """`require` for a function under `jit_with_requirements`."""

    def __init__(self) -> None:
        self.verdicts: list[_Verdict] = []

    def require(self, ok: Array, message: str, **known: Array) -> Array:
        self.verdicts.append(_Verdict(ok, collections.OrderedDict(known), message))
        return require(ok, message)

    def indices(self, name: str, indices: Array, count: int) -> tuple[Array, Array]:
        """`indices` with -1, which stands for none, for each that is out of range; and which those are."""
        message = f"{name} is outside [0, {count}) and is not -1"
        ok = self.require((indices >= -1) & (indices < count), message, **{name: indices})
        return jnp.where(ok, indices, -1), ~ok


def jit_with_requirements(fn: Callable[..., Result]) -> Callable[..., Result]:
    """Jits `fn(requirements, *arrays, **static)`. An eager call raises if a requirement was not met.

    So one line says both what raises eagerly and what fails under `jit`, and the two cannot differ.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def with_verdicts(
        static: tuple[tuple[str, object], ...], *arrays: object
    ) -> tuple[Result, list[_Verdict]]:
        requirements = Requirements()
        with mesh_of(arrays):
            return fn(requirements, *arrays, **dict(static)), requirements.verdicts

    def run(*arrays: object, **static: object) -> Result:
        result, verdicts = with_verdicts(tuple(static.items()), *arrays)
        for verdict in verdicts:
            if is_concrete(verdict.ok):
                require(verdict.ok, verdict.message, **verdict.known)
        return result

    return run


def as_scalar(name: str, x: ArrayLike) -> Array:
    index = checks.as_indices(name, x)
    if index.ndim:
        raise ValueError(f"{name} has shape {index.shape}; expected one integer")
    return index
