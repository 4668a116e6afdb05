"""Chooses an implementation for each call, in Python, at trace time."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, get_args

import jax

from jaxops._core.errors import UnsupportedError
from jaxops._core.jax_internals import (
    INTERPRETERS_NEED,
    KERNELS_NEED,
    TPU_KERNELS_ARE_AUTOMATIC,
    callbacks_rematerialised,
    give_gpu_interpreter_its_own_threads,
    synchronise_gpu_interpreter,
)
from jaxops._core.scaled_rows import CodeLayout
from jaxops._core.target import Support, Target, find_mesh, find_target
from jaxops._dispatch.operator import KERNELS, Args, Name, Operator, Result, Spec
from jaxops._dispatch.plan import Plan
from jaxops._dispatch.tuning import Implementation, Tuned, settings_for
from jaxops._parallel.by_position import spec_of_share
from jaxops._parallel.page_share import count_shares

# User contexts are part of jit's cache key, so a function traced in one is traced again in another.
_named = jax.make_user_context(None)
_interpreting = jax.make_user_context(False)
_invariant = jax.make_user_context(False)
_recorder = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which implementation one call gets, and why. `explain` returns these."""

    operator: str
    implementation: Name
    reason: str

    def __str__(self) -> str:
        return f"{self.operator}: {self.implementation} ({self.reason})"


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
    automatic choice. `"cpu"` means `"xla"` for the operators that have no CPU kernel.
    Of the settings in a `Tuned`, each operator takes those that it has.
    """
    _check_name(implementation)
    with _named(implementation):
        yield


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a query the same bits whatever else its call holds, in the operators that read pages.

    Those are the two paged attentions and the two paged indexers, also through a cache or the servers' call.
    Their results then depend neither on the other sequences, nor on the number of rows, the table's width, or
    the chunks into which a prompt was cut. Other operators are not affected.

    The device, the implementation, the types, the heads, the page size and the options must stay the same,
    and the sequence's own values be finite. `"tpu"` and `"reference"` cannot keep the promise: named, they
    raise `UnsupportedError`, and the automatic choice on a TPU is `"xla"`.
    """
    with _invariant(True):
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


def choose(
    operator: Operator[Spec, Args, Result], implementation: Implementation | None, operands: Any, spec: Spec
) -> Plan[Args, Result]:
    """Plans a call that is about to run. `operands` give the device, and a kernel's `support` gets `spec`."""
    return _confirm(choose_for_later(operator, implementation, operands, spec))


@contextlib.contextmanager
def resumed(plan: Plan[Args, Result]) -> Iterator[Plan[Args, Result]]:
    """Takes up a plan from `choose_for_later`, under the matmul precision that it was made with."""
    with jax.default_matmul_precision(plan.precision):
        yield _confirm(plan)


def _confirm(plan: Plan[Args, Result]) -> Plan[Args, Result]:
    """Raises the plan's refusal, tells `explain` of it, or logs that it is a fallback."""
    operator = plan.operator.name
    plan.raise_if_refused()
    if _recorder.value is not None:
        _recorder.value.choices.append(Choice(operator, plan.implementation, plan.reason))
    elif plan.is_fallback:
        _log_fallback(operator, plan.target.kind, plan.reason)
    return plan


@functools.cache  # So each is logged once.
def _log_fallback(operator: str, device: str, reason: str) -> None:
    logging.getLogger("jaxops").warning(
        "%s runs as plain XLA on %s, with no kernel: %s", operator, device, reason
    )


def choose_for_later(
    operator: Operator[Spec, Args, Result], implementation: Implementation | None, operands: Any, spec: Spec
) -> Plan[Args, Result]:
    """Plans a backward pass. It may never run, so nothing is raised or recorded until it is `resumed`."""
    _check_name(implementation)
    target = find_target(operands)
    whole_spec, spec = spec, spec_of_share(spec, count_shares(operands))
    if _invariant.value and operator.invariant:
        target = dataclasses.replace(target, batch_invariant=True)
    name = implementation or _named.value
    is_automatic = name is None
    refusal = None
    if name is None:
        name, reason = _automatic(operator, target, spec)
    elif name == "cpu" and not operator.has_kernel("cpu") and (not implementation or _follows_cpu(operator)):
        name, reason = "xla", f"{operator.name} has no CPU kernel"
    else:
        reason = "named in the call" if implementation else "named by use_implementation"
        if isinstance(name, Tuned):
            settings = settings_for(name, operator, strict=implementation is not None)
            target = dataclasses.replace(target, settings=settings)
            name = name._name
            reason += "".join(f", {setting}={value}" for setting, value in settings)
        refusal = _varies_with_the_batch(name, operator, target)
        if name in KERNELS and not refusal:
            if _interpreting.value and name != "cpu":
                target = dataclasses.replace(target, interpret=True)
                reason = f"{reason}, interpreted"
            refusal = _support(name, operator, target, spec).refusal
            if name == "gpu" and target.interpret and not refusal:
                give_gpu_interpreter_its_own_threads()
                if find_mesh(operands).size > 1:
                    synchronise_gpu_interpreter()
    precision = jax.config.jax_default_matmul_precision
    return Plan(operator, name, target, reason, refusal, precision, is_automatic, whole_spec)


def _follows_cpu(operator: Operator[Spec, Args, Result]) -> bool:
    """Whether it is the backward pass of a CPU kernel. Those cover forward passes alone."""
    return operator.forward is not None and operator.forward.has_kernel("cpu")


def named_kernel(implementation: Implementation | None) -> Name | None:
    """The kernel that a call must run or refuse, for a step that has none. `"cpu"` binds only in the call."""
    _check_name(implementation)
    named = implementation or _named.value
    name = named._name if isinstance(named, Tuned) else named
    return name if name in KERNELS and (implementation or name != "cpu") else None


def _automatic(operator: Operator[Spec, Args, Result], target: Target, spec: Spec) -> tuple[Name, str]:
    name = next((name for name in KERNELS if name == target.platform), None)
    if name is None or (name == "cpu" and not operator.has_kernel(name)):
        return "xla", f"there is no kernel for {target.kind}"
    if refusal := _varies_with_the_batch(name, operator, target):
        return "xla", refusal
    if objection := _support(name, operator, target, spec).objection:
        return "xla", objection
    return name, f"the kernel supports this call on {target.kind}"


def _varies_with_the_batch(name: Name, operator: Operator[Spec, Args, Result], target: Target) -> str | None:
    if target.batch_invariant and name not in operator.invariant:
        return f"the order of its sums follows the batch, so batch_invariant() rules out {name!r}"
    return None


def _support(name: Name, operator: Operator[Spec, Args, Result], target: Target, spec: Spec) -> Support:
    if not operator.has_kernel(name):
        return Support(f"{operator.name} has no {name.upper()} kernel")
    if name not in operator.scaled_rows and any(isinstance(x, CodeLayout) for x in jax.tree.leaves(spec)):
        return Support("the kernel does not read pages with a scale for each token")
    what, needed = ("interpreters", INTERPRETERS_NEED) if target.interpret else ("kernels", KERNELS_NEED)
    if name != "cpu" and jax.__version_info__ < needed:
        version = ".".join(map(str, needed))
        return Support(f"the {what} need jax {version} or newer, on Python 3.12+; this is {jax.__version__}")
    if target.platform != name and not target.interpret:
        hint = "" if name == "cpu" else "; inside `with jaxops.interpret():` it runs on the CPU"
        return Support(f"the device is {target.kind}{hint}")
    if target.devices > 1 and target.interpret:  # Its callbacks cannot run in what XLA partitions.
        return Support(
            f"the mesh has automatic axes over {target.devices} devices; "
            "the interpreter needs explicit axes, or a call inside jax.shard_map"
        )
    try:
        kernel = operator.kernel(name)
    except UnsupportedError as missing:
        return Support(str(missing))
    support = kernel.support(spec, target)
    return support._replace(drawback=support.drawback or _not_compiled(target)) if name == "tpu" else support


def _not_compiled(target: Target) -> str | None:
    """Says why a TPU kernel would run in a form that the TPU compiler has not seen, if it would."""
    unchecked = "the kernel has not been through the TPU compiler"
    if not TPU_KERNELS_ARE_AUTOMATIC:
        return f"on jax {jax.__version__} {unchecked}; name it, or upgrade jax"
    if target.devices > 1:
        return f"on automatic mesh axes {unchecked}; name it, make the axes explicit, or use jax.shard_map"
    return None


def _check_name(implementation: object) -> None:
    names = get_args(Name)
    if not isinstance(implementation, Tuned | None) and implementation not in names:
        raise ValueError(f"implementation is {implementation!r}; expected None or one of {names}")
