"""Chooses an implementation for each call, in Python, at trace time."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, get_args

import jax

from jaxops._core import config  # noqa
from jaxops._core.errors import UnsupportedError
from jaxops._core.jax_internals import (
    INTERPRETERS_NEED,
    KERNELS_NEED,
    callbacks_rematerialised,
    synchronise_gpu_interpreter,
)
from jaxops._core.target import Support, Target, find_mesh, find_target
from jaxops._dispatch.tuning import Name, Tuned, settings_for

Implementation = Name | Tuned

# User contexts are part of jit's cache key, so a function traced in one is traced again in another.
_named = jax.make_user_context(None)
_interpreting = jax.make_user_context(False)
_recorder = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which implementation one call gets, and why. `explain` returns these."""

    operator: str
    implementation: Name
    reason: str

    def __str__(self) -> str:
        return f"{self.operator}: {self.implementation} ({self.reason})"


@dataclasses.dataclass(frozen=True)
class Plan:
    """A choice in the form that runs it: hashable, and independent of any context."""

    operator: str
    implementation: Name
    target: Target

    @property
    def formula(self) -> "Plan":
        return dataclasses.replace(self, implementation="reference")

    def resolve(self, xla: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
        """The chosen function. An operator's four implementations share one signature."""
        if self.implementation in ("xla", "reference"):
            return xla if self.implementation == "xla" else reference
        kernel = getattr(_kernel_module(self.implementation, self.operator), self.operator)
        return functools.partial(kernel, target=self.target)


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Runs kernels named `"gpu"` or `"tpu"` on the CPU, in Pallas's interpreters.

    Race and bounds checks are on. This is for tests and debugging: a step takes about 10 ms.
    """
    with _interpreting(True), callbacks_rematerialised():
        yield


@contextlib.contextmanager
def use_implementation(implementation: Implementation | None) -> Iterator[None]:
    """Names the implementation for every call traced inside that does not name its own.

    As with `implementation=`, a named kernel runs or raises `UnsupportedError`. None restores the
    automatic choice. Of the settings in a `Tuned`, each operator takes those that it has.
    """
    _check_name(implementation)
    with _named(implementation):
        yield


class _Recorder:
    """Equal only to itself, so jitted functions are traced again under each new one."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Choice]:
    """The distinct choices that `fn(*args, **kwargs)` would make, in order. Nothing is computed.

    `fn` is an operator or any function that calls operators, jitted or not. A `jax.ShapeDtypeStruct`
    can stand for an array.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    specs = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}

    def call(arrays: dict[int, jax.Array]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        fn(*args, **kwargs)

    recorder = _Recorder()
    with _recorder(recorder):
        jax.eval_shape(call, specs)
    return list(dict.fromkeys(recorder.choices))


@dataclasses.dataclass(frozen=True)
class Decision:
    """A choice that is made now, and may be acted on later or never."""

    plan: Plan
    reason: str
    refusal: str | None = None

    def act(self) -> Plan:
        operator, name = self.plan.operator, self.plan.implementation
        if self.refusal:
            raise UnsupportedError(f"{operator} cannot use implementation={name!r}: {self.refusal}")
        if _recorder.value is not None:
            _recorder.value.choices.append(Choice(operator, name, self.reason))
        return self.plan


def choose(operator: str, implementation: Implementation | None, operands: Any, *facts: Any) -> Plan:
    """Plans a call. `operands` give the target device, and `facts` go to the kernel's `support`."""
    return decide(operator, implementation, operands, *facts).act()


def decide(operator: str, implementation: Implementation | None, operands: Any, *facts: Any) -> Decision:
    _check_name(implementation)
    target, name, refusal = find_target(operands), implementation or _named.value, None
    if name is None:
        name, reason = _automatic(operator, target, facts)
    else:
        reason = "named in the call" if implementation else "named by use_implementation"
        if isinstance(name, Tuned):
            settings = settings_for(name, operator, strict=implementation is not None)
            target, name = dataclasses.replace(target, settings=settings), name._name
            reason += "".join(f", {setting}={value}" for setting, value in settings)
        if name in ("gpu", "tpu"):
            if _interpreting.value:
                target, reason = dataclasses.replace(target, interpret=True), f"{reason}, interpreted"
            refusal = _support(name, operator, target, facts).refusal
            if name == "gpu" and target.interpret and not refusal and find_mesh(operands).size > 1:
                synchronise_gpu_interpreter()
    return Decision(Plan(operator, name, target), reason, refusal)


def _automatic(operator: str, target: Target, facts: tuple[Any, ...]) -> tuple[Name, str]:
    if target.platform not in ("gpu", "tpu"):
        return "xla", f"there is no kernel for {target.kind}"
    name: Name = "gpu" if target.platform == "gpu" else "tpu"
    support = _support(name, operator, target, facts)
    if objection := support.refusal or support.drawback:
        return "xla", objection
    return name, f"the kernel supports this call on {target.kind}"


def _support(name: str, operator: str, target: Target, facts: tuple[Any, ...]) -> Support:
    what, needed = ("interpreters", INTERPRETERS_NEED) if target.interpret else ("kernels", KERNELS_NEED)
    if jax.__version_info__ < needed:
        version = ".".join(map(str, needed))
        return Support(f"the {what} need jax {version} or newer, on Python 3.12+; this is {jax.__version__}")
    if target.platform != name and not target.interpret:
        return Support(f"the device is {target.kind}; inside `with jaxops.interpret():` it runs on the CPU")
    if target.devices > 1:
        return Support(
            f"the mesh has automatic axes over {target.devices} devices; "
            "a kernel needs explicit axes, or a call inside jax.shard_map"
        )
    try:
        kernel = _kernel_module(name, operator)
    except (ImportError, AttributeError) as error:  # Pallas is experimental, and its names move.
        return Support(f"the kernel does not load on jax {jax.__version__}: {error}")
    return kernel.support(target, *facts)


def _kernel_module(name: str, operator: str) -> ModuleType:
    import pathlib

    root = pathlib.Path(importlib.import_module(f"jaxops.pallas_kernels.{name}").__file__).parent
    (found,) = root.rglob(f"{operator.replace('quant_rms_norm', 'norm')}.py")
    path = ".".join(found.relative_to(root).with_suffix("").parts)
    return importlib.import_module(f"jaxops.pallas_kernels.{name}.{path}")


def _check_name(implementation: object) -> None:
    names = get_args(Name)
    if not isinstance(implementation, Tuned | None) and implementation not in names:
        raise ValueError(f"implementation is {implementation!r}; expected None or one of {names}")
