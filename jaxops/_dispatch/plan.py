"""A choice of implementation, in the form that runs it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Self

from jaxops._core.args.record import ResultAxes
from jaxops._core.target import Target
from jaxops._dispatch.operator import KERNELS, Args, Name, Operator, Result
from jaxops._parallel.exported import on_this_cpu_only
from jaxops._parallel.per_shard import per_shard, run_per_shard


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Args, Result]):
    """It is hashable and depends on no context, so it can be a static argument of `jit`."""

    operator: Operator[Any, Args, Result]
    implementation: Name
    target: Target
    reason: str = dataclasses.field(compare=False)
    refusal: str | None = None
    """Why a named kernel cannot run. A backward pass's is raised only if the call is differentiated."""
    precision: str | None = None
    """The caller's matmul precision, for a backward rule. That is traced after the caller's contexts end."""
    is_automatic: bool = False

    @property
    def as_reference(self) -> Self:
        return dataclasses.replace(self, implementation="reference")

    def run_on_one_device(self, args: Args) -> Result:
        """Calls the implementation itself."""
        if self.implementation == "cpu" and self.is_automatic:
            named = dataclasses.replace(self, is_automatic=False)
            portable = dataclasses.replace(named, implementation="xla")
            return on_this_cpu_only(named.run_on_one_device, portable.run_on_one_device, args)
        if self.implementation in KERNELS:
            return self.operator.kernel(self.implementation).run(args, self.target)
        if self.implementation == "xla" and self.operator.xla:
            return self.operator.xla(args, self.target)
        return self.operator.reference(args)

    def run(self, args: Args, on_shard: Callable[[Args], Result] | None = None) -> Result:
        """Calls the implementation, or `on_shard` in its place, under any `vmap` and on any mesh."""
        is_reference = self.implementation == "reference"
        return run_per_shard(self.operator.name, on_shard or self.run_on_one_device, args, is_reference)

    def per_shard(self, fn: Callable[..., Any], results: ResultAxes, /, **labels: str) -> Callable[..., Any]:
        """Wraps a step of this call that is not the implementation, and that takes plain arrays."""
        return per_shard(self.operator.name, fn, labels, results, self.implementation == "reference")
