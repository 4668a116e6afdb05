"""The one record of an operator's cases."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxops._cli.bench.case import Case
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.example import Example

Rows = Mapping[str, Call]
Benchmark = Callable[[Call], Case]
"""It draws a call's inputs, adds the baselines and counts the work."""
Timed = dict[str, tuple[Benchmark, Call]]


@dataclasses.dataclass(frozen=True)
class Cases:
    """An operator with no kernel needs only `examples` and `checked`."""

    operator: str
    examples: Sequence[Example] = ()
    """The shared suites put these through the transformations, the meshes and bad input."""
    checked: Rows = dataclasses.field(default_factory=dict)
    """`jaxops check` runs these: a `plain` row, which runs inside callers' programs, an `odd` one whose sizes
    fit no tile, and `long` ones that cross the operator's chunks of queries and splits of keys."""
    compiled: Rows = dataclasses.field(default_factory=dict)
    """Both compilers build these, which are held to their `scratch` and to what their speed depends on."""
    compiled_odd: Rows = dataclasses.field(default_factory=dict)
    """Both compilers build these too, but no kernel is tuned for their sizes, so they may copy and spill."""
    compiled_for_gpu: Rows = dataclasses.field(default_factory=dict)
    """These are odd calls that the TPU kernels do not take."""
    drawn: Callable[[Draw], Call] | None = None
    """The sweep lowers such calls, to find one that a kernel's `support` accepts in error."""
    timed: Callable[[str], Timed] = lambda platform: {}
    """`jaxops bench` times these on a platform."""


def timed_by(benchmark: Benchmark, rows: Rows) -> Timed:
    return {name: (benchmark, call) for name, call in rows.items()}
