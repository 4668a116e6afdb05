"""A choice of implementation, in the form that runs it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Self

from jaxops._core.args.record import ResultAxes
from jaxops._core.errors import UnsupportedError
from jaxops._core.target import Target
from jaxops._dispatch.operator import KERNELS, Args, Name, Operator, Result
from jaxops._parallel.by_position import run_on_share, spec_of_share
from jaxops._parallel.exported import unless_moved
from jaxops._parallel.page_share import PageShare
from jaxops._parallel.per_shard import per_shard, run_per_shard
from jaxops._parallel.ring import Travel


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
    spec: object = dataclasses.field(default=None, compare=False)
    """The call's, with whole pages."""

    @property
    def as_reference(self) -> Self:
        return dataclasses.replace(self, implementation="reference")

    @property
    def is_fallback(self) -> bool:
        """Whether an accelerator goes without a kernel that would have made a large difference."""
        chose_xla = self.is_automatic and self.implementation == "xla"
        return chose_xla and self.operator.multiplies and self.target.platform != "cpu"

    def run_on_one_device(self, args: Args) -> Result:
        """Calls the implementation itself, on this device's tokens if the pages are sharded by position."""
        if share := PageShare.of(args):
            return run_on_share(self._for_shares(share.devices).run_on_one_device, args, share)
        # An exported program can hold no CPU kernel, nor what divides any kernel along automatic axes.
        if self.implementation in KERNELS and self.is_automatic:
            named = dataclasses.replace(self, is_automatic=False)
            forms = (
                named.run_on_one_device,
                dataclasses.replace(named, implementation="xla").run_on_one_device,
            )
            if self.implementation == "cpu":
                return unless_moved(*forms, args, platform="cpu")
            if self.target.devices > 1:
                return unless_moved(*forms, args, platform=None)
        if self.implementation in KERNELS:
            return self.operator.kernel(self.implementation).run(args, self.target)
        if self.implementation == "xla" and self.operator.xla:
            return self.operator.xla(args, self.target)
        return self.operator.reference(args)

    def _for_shares(self, devices: int) -> Self:
        """Asks the kernel again, since along automatic axes the choice did not know of the shares."""
        if self.implementation not in KERNELS:
            return self
        kernel = self.operator.kernel(self.implementation)
        support = kernel.support(spec_of_share(self.spec, devices), self.target)
        if self.is_automatic and support.objection:
            return dataclasses.replace(self, implementation="xla")
        dataclasses.replace(self, refusal=support.refusal).raise_if_refused()
        return self

    def raise_if_refused(self) -> None:
        if self.refusal:
            raise UnsupportedError(
                f"{self.operator.name} cannot use implementation={self.implementation!r}: {self.refusal}"
            )

    def run(
        self, args: Args, on_shard: Callable[[Args], Result] | None = None, travel: Travel | None = None
    ) -> Result:
        """Calls the implementation, or `on_shard` in its place, under any `vmap` and on any mesh.

        Where `travel` wants it, `on_shard` gets only this device's keys, and finds the others on the `Ring`.
        """
        is_reference = self.implementation == "reference"
        return run_per_shard(
            self.operator.name, on_shard or self.run_on_one_device, args, is_reference, travel
        )

    def per_shard(self, fn: Callable[..., Any], results: ResultAxes, /, **labels: str) -> Callable[..., Any]:
        """Wraps a step of this call that is not the implementation, and that takes plain arrays."""
        return per_shard(self.operator.name, fn, labels, results, self.implementation == "reference")
