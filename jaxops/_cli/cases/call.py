"""A call of an operator, with arrays that are only described."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxops._cli.cases.inputs import LAYER, MIB, Input, Shape, Storage, pool

ROUNDING = 3e-2
"""The tolerance of an operator that multiplies in 16 bits."""


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An operator with its arguments. It is a function of the arrays among them, in their order."""

    operator: Callable[..., object]
    arguments: Mapping[str, Any]
    """By the operator's own names. An `Input` or a `Storage` is traced, and any other value is a constant."""
    tolerance: float = 0.0
    """The error that the check allows in a row of any result, as a share of that row's norm."""
    differentiated: int = 0
    """How many of the leading inputs have a gradient."""
    scratch: int = MIB
    """The compile check's bound on XLA's temporary bytes, which is far below a copy of a cache."""
    in_place: bool = False
    """Whether the compile check donates the first input, and requires the result to reuse it."""
    highest: bool = False
    """Whether float32 is multiplied at its full precision."""

    @property
    def inputs(self) -> dict[str, Input | Storage]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, Input | Storage)}

    def __call__(self, *arrays: object) -> Any:
        return self.operator(**{**self.arguments, **dict(zip(self.inputs, arrays, strict=True))})

    def passing(self, **arguments: object) -> "Call":
        """The same call with further arguments, or with others in the place of some."""
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    def shape(self, name: str) -> Shape:
        return self.arguments[name].shape

    def dtype(self, name: str) -> np.dtype[np.generic]:
        return np.dtype(self.arguments[name].dtype)

    def constant(self, name: str) -> int:
        return self.arguments[name]

    @property
    def num_keys(self) -> int:
        """How many keys a sequence has, or has room for in its row of the page table."""
        if "page_table" not in self.arguments:
            return self.shape("k")[1]
        return (
            self.shape("page_table")[1] * self.shape("k_pages" if "k_pages" in self.arguments else "pages")[2]
        )

    def specs(self, platform: str) -> list[Any]:
        return [x.spec(platform) for x in self.inputs.values()]

    def on_device(self) -> list[Any]:
        return [x.on_device(seed) for seed, x in enumerate(self.inputs.values())]


def highest(call: Call) -> Call:
    """Holds a float32 call to its own precision, which an accelerator has only when it is asked for."""
    return dataclasses.replace(call, highest=True, tolerance=2e-4)


def in_pools(call: Call, tokens: int) -> Call:
    """Gives a call its pages as a `PagedKVCache` does: as one layer of pools with room for `tokens`."""
    pools = {
        name: pool(x, tokens)
        for name, x in call.inputs.items()
        if name.endswith("pages") and isinstance(x, Input)
    }
    return call.passing(**pools, layer=LAYER)


def with_gradient(loss: Call) -> Call:
    """A call of a loss that returns its sum and the gradients of that."""
    step = jax.value_and_grad(lambda *arrays: loss(*arrays).sum(), range(loss.differentiated))
    return Call(lambda **arrays: step(*arrays.values()), loss.inputs, scratch=loss.scratch)
