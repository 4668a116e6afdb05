"""Runs cases in a process of its own, and reports on each."""

import time
import traceback
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import NDArray

import jaxops
from jaxops._cli.check.case import Case
from jaxops._cli.check.catalogue import CASES, PORTABLE_CASES
from jaxops._cli.workers import Report, serve
from jaxops._dispatch.operator import KERNELS, OPERATORS, Name

Arrays = list[NDArray[np.generic]]


class Mismatch(Exception):
    """The implementation ran, and did something wrong."""


def check(case: Case, implementation: Name, **settings: int) -> Report:
    """A kernel that refuses the call leaves it to `xla`, so that is checked in its place."""
    report: Report = {"implementation": implementation, "tolerance": case.tolerance}
    start, rng = time.perf_counter(), np.random.default_rng(0)
    try:
        inputs = [x.on_host(rng) for x in case.inputs]
        try:
            named = jaxops.Tuned(implementation, **settings) if settings else implementation
            got, again = _run(case, named, inputs, times=2)
        except jaxops.UnsupportedError as refusal:
            report |= {"implementation": "xla", "refusal": str(refusal)}
            got, again = _run(case, "xla", inputs, times=2)
        baseline: Name = "reference" if case.baseline == report["implementation"] else case.baseline
        (expected,) = _run(case, baseline, inputs, times=1)
        errors = [error(*pair) for pair in zip(got, expected, strict=True)]
        report["error"] = min(max(errors), np.finfo(np.float32).max.item())  # JSON has no infinity.
        if max(errors) > case.tolerance:
            listed = ", ".join(f"{x:.2g}" for x in errors)
            raise Mismatch(
                f"the results' errors against {baseline} are {listed}; the limit is {case.tolerance}"
            )
        if case.repeatable and not _same_bits(got, again):
            raise Mismatch("a second run on the same inputs gave other bits")
        report["status"] = "ok"
    except Mismatch as mismatch:
        report |= {"status": "wrong", "message": str(mismatch)}
    except Exception:
        report |= {"status": "failed", "message": traceback.format_exc()}
    return report | {"seconds": time.perf_counter() - start}


def _run(case: Case, implementation: jaxops.Implementation, inputs: Arrays, times: int) -> list[Arrays]:
    precision = "highest" if implementation == "reference" else case.precision
    donated = range(len(inputs) if case.donated else 0)
    program = jax.jit(case, donate_argnums=donated) if case.jitted else case
    runs = []
    with jaxops.use_implementation(implementation), jax.default_matmul_precision(precision):
        for _ in range(times):
            # A CPU would share the host's buffer, and a write to it could then not be seen.
            arrays = [jax.device_put(x.copy()) for x in inputs]
            runs.append([np.asarray(x) for x in jax.tree.leaves(program(*arrays))])
            if not case.donated and not _same_bits(jax.device_get(arrays), inputs):
                raise Mismatch(f"{implementation} wrote over an input that was not donated")
    return runs


def error(got: NDArray[np.generic], expected: NDArray[np.generic]) -> float:
    """The worst row's, as `Case.tolerance` defines it. Indices, NaNs and infinities must be equal."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"a result is {got.dtype}{got.shape}; expected {expected.dtype}{expected.shape}")
    if got.dtype == np.int32:
        return 0.0 if np.array_equal(got, expected) else np.inf
    got, expected = (np.atleast_1d(x).astype(np.float32) for x in (got, expected))
    finite = np.isfinite(got) & np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    got, expected = (np.where(finite, x, 0) for x in (got, expected))
    with np.errstate(all="ignore"):  # Garbage can overflow, and a result can be all zeros.
        distance, norm = (np.linalg.norm(x, axis=-1) for x in (got - expected, expected))
        return float(np.where(distance == 0, 0, distance / np.maximum(norm, norm.mean())).max())


def _same_bits(first: Arrays, second: Arrays) -> bool:
    return all(x.tobytes() == y.tobytes() for x, y in zip(first, second, strict=True))


def _reports(name: str) -> Iterator[Report]:
    if name in PORTABLE_CASES:
        yield check(PORTABLE_CASES[name], "gpu", portable=1)
        return
    operator = OPERATORS.get(name.partition("/")[0])  # None for a decoder, which calls several.
    kernels = (x for x in KERNELS if x == jax.default_backend() and (not operator or operator.has_kernel(x)))
    yield check(CASES[name], next(kernels, "xla"))


if __name__ == "__main__":
    serve(_reports)
