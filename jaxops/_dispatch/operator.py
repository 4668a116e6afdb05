"""The record that describes an operator: its name, and the functions that implement it."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import jax

from jaxops._core.args.record import Record
from jaxops._core.config import PORTABLE, Settings, settings_of
from jaxops._core.errors import UnsupportedError
from jaxops._core.target import Support, Target
from jaxops._cpu import library

Name = Literal["gpu", "tpu", "cpu", "xla", "reference"]
KERNELS: tuple[Name, ...] = ("gpu", "tpu", "cpu")
_PACKAGES = {"gpu": "jaxops.pallas_kernels.gpu", "tpu": "jaxops.pallas_kernels.tpu", "cpu": "jaxops._cpu"}

Spec = TypeVar("Spec")
"""The shapes, types and options of a call, which are known before its arguments are normalised."""
Args = TypeVar("Args", bound=Record)
Result = TypeVar("Result")

OPERATORS: dict[str, "Operator[Any, Any, Any]"] = {}
"""Every operator that has been defined, by name."""


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[Spec, Args, Result]):
    support: Callable[[Spec, Target], Support]
    run: Callable[[Args, Target], Result]
    config: type | None = None
    """The config whose settings `Tuned` may change in a call of this operator."""


@dataclasses.dataclass(frozen=True)
class LazyKernel:
    """Says where the parts of a `Kernel` are, so that Pallas, which is slow to import, waits for a call.

    Each part is "module:name", inside its back end's package. A bare name is in the module of `run`.
    `tests/dispatch/test_operator.py` loads every kernel, and holds its annotations to its operator's.
    """

    run: str
    support: str = "support"
    config: str | None = None

    def load(self, package: str) -> Kernel[Any, Any, Any]:
        home, _ = self.run.split(":")

        def find(part: str) -> Any:
            return pkgutil.resolve_name(f"{package}.{part}" if ":" in part else f"{package}.{home}:{part}")

        return Kernel(find(self.support), find(self.run), find(self.config) if self.config else None)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator(Generic[Spec, Args, Result]):
    """Every implementation takes the same record, which holds one device's arrays and no mapped axis."""

    name: str
    reference: Callable[[Args], Result]
    xla: Callable[[Args, Target], Result] | None = None
    """None if XLA does best with the reference."""
    xla_config: type | None = None
    spec: type[Spec] | None = None
    """What its kernels' `support` takes."""
    gpu: LazyKernel | None = None
    tpu: LazyKernel | None = None
    cpu: LazyKernel | None = None
    forward: "Operator[Any, Any, Any] | None" = None
    """The operator whose backward pass this is. It takes that one's settings."""
    multiplies: bool = False
    """Whether it uses the matrix units, as attention and the indexer do.

    Its GPU kernel then has a portable form, and an accelerator that gets `xla` for it is told why.
    """
    invariant: tuple[Name, ...] = ()
    """The implementations that heed `Target.batch_invariant`, with `xla`. With none, the call ignores it."""
    scaled_rows: tuple[Name, ...] = ()
    """The kernels that know of pages with a scale for each token. The others are never given those."""

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def has_kernel(self, name: Name) -> bool:
        return name in KERNELS and getattr(self, name) is not None

    def kernel(self, name: Name) -> Kernel[Spec, Args, Result]:
        """Loads a kernel that the operator has, or raises `UnsupportedError`."""
        lazy: LazyKernel = getattr(self, name)
        if name == "cpu":
            library.load()
        try:
            return lazy.load(_PACKAGES[name])
        except (ImportError, AttributeError) as error:  # Pallas is experimental, and its names move.
            raise UnsupportedError(f"the kernel does not load on jax {jax.__version__}: {error}") from error

    def settings(self, name: Name) -> Settings:
        """The block settings of one implementation."""
        if self.forward:
            return self.forward.settings(name)
        if not self.has_kernel(name):
            return settings_of(self.xla_config) if name == "xla" and self.xla_config else {}
        kernel = self.kernel(name)
        own = settings_of(kernel.config) if kernel.config else {}
        return own | {PORTABLE: (0, 1)} if name == "gpu" and self.multiplies else own
