"""Removes each barrier, wait, commit and fence of the GPU kernels in turn, and has the PTX machine notice.

    python -m tests.compile.synchronisation [FILTER...]

That finds a scenario for each place that has none, among those whose names contain a filter, and records it.

The places are found in the source. Each is given a switch, in the loaded code alone. A scenario first runs
with all of them on. Then each of its launches that reached a place is compiled without it, and run again.
"""

import ast
import contextlib
import functools
import importlib
import json
import operator
import pathlib
import re
import sys
import types
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from jaxops.pallas_kernels import gpu
from tests.compile.ptx_scenarios import SCENARIOS
from tests.support.ptx.launch import Kernel

RECORD = pathlib.Path(__file__).with_suffix(".json")
_ROOT = pathlib.Path(gpu.__file__).parent
_FILES = [path for path in sorted(_ROOT.rglob("*.py")) if "interpreter" not in path.name]
# The hardware's operations, and the kernels' own names for those and for their combinations.
_SYNCHRONISES = re.compile(
    r"_?(barrier(_wait|_arrive)?|warpgroup_barrier|commit(_smem)?|sync|meet|land|wait(_\w+)?|release|announce"
    r"|(begin|end)_turn|take_turns|end_group_of_fetches|wgmma_accumulator_load)"
)
_SYNCHRONISING_PTX = re.compile(r"ptx\.asm\(.*(wait|commit|fence|bar\.).*")


class _Switches(ast.NodeTransformer):
    """Turns each `f` that synchronises into `_switched("file:function:f#n", f)`."""

    def __init__(self, path):
        self.file, self.scope, self.places = path.relative_to(_ROOT).as_posix(), [], {}

    def visit_FunctionDef(self, node):
        self.scope.append(node.name)
        self.generic_visit(node)
        self.scope.pop()
        return node

    def visit_ClassDef(self, node):
        return self.visit_FunctionDef(node)

    def visit_Attribute(self, node):
        """A method can be passed on, to be called later."""
        return (
            self.switched(node, node.attr) if _SYNCHRONISES.fullmatch(node.attr) else self.generic_visit(node)
        )

    def visit_Expr(self, node):
        self.generic_visit(node)
        function = getattr(node.value, "func", None)
        if isinstance(function, ast.Name) and _SYNCHRONISES.fullmatch(function.id):
            node.value.func = self.switched(function, function.id)
        return node

    def visit_Call(self, node):
        if _SYNCHRONISING_PTX.fullmatch(ast.unparse(node)):
            node.func = self.switched(node.func, "asm")
            return node
        return self.generic_visit(node)

    def visit_keyword(self, node):
        return node if node.arg == "between" else self.generic_visit(node)  # Only the interpreter calls that.

    def switched(self, node, name):
        stem = f"{self.file}:{'.'.join(self.scope)}:{name}#"
        place = f"{stem}{1 + sum(other.startswith(stem) for other in self.places)}"
        self.places[place] = node.lineno
        return ast.copy_location(
            ast.Call(ast.Name("_switched", ast.Load()), [ast.Constant(place), node], []), node
        )


@functools.cache
def _with_switches(path):
    """A file's code, and the line of each of its places."""
    switches = _Switches(path)
    tree = ast.fix_missing_locations(switches.visit(ast.parse(path.read_text())))
    return compile(tree, path, "exec"), switches.places


PLACES = {place: line for path in _FILES for place, line in _with_switches(path)[1].items()}


def _functions_in(code):
    """The code of a module's functions and of its classes' methods."""
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        is_class = "__qualname__" in inner.co_names
        yield from _functions_in(inner) if is_class else [inner]


class _Switchboard:
    removed = None
    reached = frozenset()

    def switched(self, place, function):
        def run(*args, **options):
            self.reached |= {place}
            if place != self.removed:
                return function(*args, **options)
            # This one returns the products too, so it stays, and waits for none.
            return function(*args, wait_n=7) if "wait_n" in options else None

        return run

    @contextlib.contextmanager
    def installed(self):
        """Functions that were made meanwhile, such as a kernel's body, keep their switches."""
        with contextlib.ExitStack() as stack:
            for path in _FILES:
                module_code, places = _with_switches(path)
                name = ".".join(path.relative_to(_ROOT).with_suffix("").parts)
                for code in _functions_in(module_code):
                    if any(f":{code.co_qualname}{end}" in place for place in places for end in ".:"):
                        module = importlib.import_module(f"{gpu.__name__}.{name}")
                        module._switched = self.switched
                        function = operator.attrgetter(code.co_qualname)(module)
                        stack.callback(setattr, function, "__code__", function.__code__)
                        function.__code__ = code
            yield


_SWITCHBOARD = _Switchboard()


class _Launch(NamedTuple):
    kernel: Kernel
    operands: list[np.ndarray]
    places: frozenset[str]


@functools.cache
def _launches_of(scenario):
    """Runs the scenario whole, so a complaint about one of its launches is due to the removal."""
    launches, reached, compile_kernel = [], {}, Kernel.compile

    def compile_and_note(kernel):
        _SWITCHBOARD.reached = frozenset()
        run = compile_kernel(kernel)
        reached[id(kernel)] = _SWITCHBOARD.reached
        return run

    def note(kernel, operands):
        launches.append(_Launch(kernel, [np.array(x) for x in operands], reached[id(kernel)]))

    jax.clear_caches()
    with _SWITCHBOARD.installed(), mock.patch.object(Kernel, "compile", compile_and_note):
        SCENARIOS[scenario](on_launch=note)
    jax.clear_caches()
    return launches


def complaint(place, scenario):
    """What the machine says of the scenario without this place, or None. Wrong numbers do not count."""
    for launch in (x for x in _launches_of(scenario) if place in x.places):
        with _SWITCHBOARD.installed(), mock.patch.object(_SWITCHBOARD, "removed", place):
            run = launch.kernel.compile()
        try:
            run(*launch.operands)
        except AssertionError as fault:
            return str(fault).splitlines()[0]
    return None


def main(filters):
    recorded = json.loads(RECORD.read_text())
    recorded = {place: name for place, name in recorded.items() if place in PLACES and name in SCENARIOS}
    for scenario in (x for x in SCENARIOS if not filters or any(text in x for text in filters)):
        for place in [x for x in PLACES if x not in recorded]:
            if any(place in launch.places for launch in _launches_of(scenario)):
                if found := complaint(place, scenario):
                    recorded[place] = scenario
                print(f"{place}, in {scenario}: {found or 'not noticed'}", flush=True)
        RECORD.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
    for place in (x for x in PLACES if x not in recorded):
        print(f"NO SCENARIO NOTICES {place}, line {PLACES[place]}")
    print(f"{len(recorded)} of {len(PLACES)} removals are noticed")


if __name__ == "__main__":
    main(sys.argv[1:])
