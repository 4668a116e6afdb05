"""What the table is made of: a call of an operator, and a family's named calls."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxops._cli.cases.inputs import LAYER, MIB, Input, Shape, Storage, pool

ROUNDING = 3e-2
"""The tolerance of an operator that multiplies in 16 bits."""


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An operator with its arguments. It is a function of the arrays among them, in their order."""

    operator: Callable[..., Any]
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


Rows = Mapping[str, Call]


@dataclasses.dataclass(frozen=True)
class Family:
    """The named calls of a family's operators, by who runs them."""

    checked: Mapping[str, Rows]
    """`jaxops check` runs these, by operator. Each has a `plain` row, which runs inside callers' programs, an
    `odd` one whose sizes fit no tile, and `long` ones that cross its chunks of queries and splits of keys."""
    compiled: Rows
    """Both compilers build these, which are held to their `scratch` and to what their speed depends on."""
    compiled_odd: Rows
    """Both compilers build these too, but no kernel is tuned for their sizes, so they may copy and spill."""
    compiled_for_gpu: Rows = dataclasses.field(default_factory=dict)
    """These are odd calls that the TPU kernels do not take."""
    timed: Callable[[str], Rows] = lambda platform: {}
    """`jaxops bench` times these on a platform. The start of a name picks its baselines."""
