"""What a benchmark case is made of."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a case's job."""

    run: Callable[[], object] | None
    """Starts the job once and returns its result, of which the first is checked. None if only compiled."""
    wait: Callable[[object], object] = jax.block_until_ready
    as_result: Callable[[Any], ArrayLike] = lambda result: result
    """Puts a result in the reference's form. It is not timed."""
    scratch: int | None = None
    """The bytes that the compiled job needs besides its arguments and results."""
    note: str | None = None
    """For a job that is not timed, what to show in place of its scratch."""
    expected: Callable[[], ArrayLike] | None = None
    """Its own reference, if it does another job than the case's, for comparison."""
    self_timed: Callable[[], tuple[object, list[float]]] | None = None
    """In place of `run`, for a job in another process: its result, and the seconds of each round."""


Builder = Callable[[], Contender]


@dataclasses.dataclass(frozen=True)
class Case:
    sizes: str
    contenders: Mapping[str, Builder]
    """Ours first. Each is built apart, so a peer that is missing or fails loses only its own row."""
    expected: Callable[[], ArrayLike | None] = lambda: None
    """Contenders that are only compiled need none."""
    tolerance: float = 0.0
    """On the error's norm, relative to the reference's."""
    bytes: int = 0
    """The least that the job must read and write."""
    flops: int = 0
    tokens: int = 0
    only_reads: bool = False
    """Whether the job writes next to nothing, so that on a CPU its ceiling is the rate of reading."""


def scratch_of(compiled: jax.stages.Compiled) -> int:
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def only_compiled(sizes: str, programs: Mapping[str, tuple[Callable[..., object], Sequence[object]]]) -> Case:
    """A case of functions and the specs of their arguments, which are too large to run."""

    def build(fn: Callable[..., object], specs: Sequence[object]) -> Contender:
        return Contender(None, scratch=scratch_of(jax.jit(fn).lower(*specs).compile()))

    return Case(sizes, {name: functools.partial(build, *program) for name, program in programs.items()})
