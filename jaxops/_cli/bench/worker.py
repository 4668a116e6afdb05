"""Runs cases in a process of its own, and reports each result as soon as it has it."""

import functools
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._cli.bench import catalogue
from jaxops._cli.bench.case import Case, Contender
from jaxops._cli.bench.job import swept
from jaxops._cli.workers import Report, serve

_ROUNDS = 7
_SLOW_ROUNDS = 3  # For a job that takes a second or more.
_ROUND_SECONDS = 0.05


def measure(case: Case, side_by_side: bool = True) -> Iterator[Report]:
    """The case's description, then each contender's name before it runs and its row after.

    Compiling takes most of the time. `side_by_side` does it for all in threads, before any is timed.
    """
    work = {"bytes": case.bytes, "flops": case.flops, "tokens": case.tokens}
    yield {"sizes": case.sizes, **work, "only_reads": case.only_reads and jax.default_backend() == "cpu"}
    if not case.contenders:
        return
    builders = case.contenders
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if side_by_side:
            builders = {name: pool.submit(build).result for name, build in builders.items()}
        expected = jax.block_until_ready(case.expected())
    for name, build in builders.items():
        yield {"running": name}
        try:
            row = _check_and_time(build(), expected, case.tolerance)
        except ImportError as missing:
            row = {"status": "absent", "note": f"no {missing.name}"}
        except NotImplementedError as refusal:  # Among them `jaxops.UnsupportedError`.
            row = {"status": "absent", "note": one_line(refusal)}
        except Exception as failure:
            row = {"status": "failed", "note": one_line(failure)}
        yield {"name": name, **row}


def _check_and_time(contender: Contender, expected: ArrayLike | None, tolerance: float) -> Report:
    if contender.run is not None:
        result, rounds = contender.run(), functools.partial(_time, contender.run, contender.wait)
    elif contender.self_timed is not None:
        result, measured = contender.self_timed()
        rounds = functools.partial(list, measured)
    else:
        note = contender.note or f"{(contender.scratch or 0) / 2**20:.0f} MiB of scratch"
        return {"status": "compiled", "scratch": contender.scratch, "note": note}
    expected = contender.expected() if contender.expected else expected
    error = float(_relative_error(contender.as_result(result), expected))
    if not error <= tolerance:
        return {"status": "wrong", "note": f"error {error:.2g}, above {tolerance:g}"}
    seconds = rounds()
    times = {"seconds": statistics.median(seconds), "fastest": min(seconds), "slowest": max(seconds)}
    return {"status": "ok", "error": error, **times}


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


@jax.jit
def _relative_error(got: jax.Array, expected: jax.Array) -> jax.Array:
    if got.shape != expected.shape:
        raise ValueError(f"the result has shape {got.shape}; the reference has {expected.shape}")
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(got - expected).sum() / jnp.square(expected).sum())


def _time(run: Callable[[], object], wait: Callable[[object], object]) -> list[float]:
    """Calls are queued back to back and waited for together, so that the device never waits for the host."""

    def one_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        wait(result)
        return (time.perf_counter() - start) / calls

    # The first calls are slow, and a short round times the wait more than the calls.
    calls = 1
    while (
        calls < 1024
        and (first := one_round(calls)) < 1
        and min(first, one_round(calls)) * calls < _ROUND_SECONDS
    ):
        calls *= 4
    seconds = [one_round(calls)]
    seconds += [one_round(calls) for _ in range((_ROUNDS if seconds[0] < 1 else _SLOW_ROUNDS) - 1)]
    return seconds


def _reports(name: str, tune: bool, side_by_side: bool) -> Iterator[Report]:
    gc.collect()  # The last case's arrays.
    try:
        case = catalogue.cases(jax.default_backend())[name]()
        case = swept(case, jax.default_backend()) if tune and name not in catalogue.CEILINGS else case
        yield from measure(case, side_by_side)
    except Exception as failure:
        sys.exit(one_line(failure))


if __name__ == "__main__":
    serve(_reports)
