"""Runs one case in a process of its own, and reports each result as a line of JSON as soon as it has it."""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.bench import catalogue
from jaxops.bench.case import Case, Contender

_ROUNDS = 7
_ROUND_SECONDS = 0.05


def describe_device() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "cpu_cores": cores,
        "jax": jax.__version__,
    }


def measure(case: Case) -> Iterator[dict[str, Any]]:
    """The case's description, then each contender's name before it runs and its row after."""
    yield {"sizes": case.sizes, "bytes": case.bytes, "flops": case.flops, "tokens": case.tokens}
    expected = case.expected()
    for name, build in case.contenders.items():
        yield {"running": name}
        try:
            contender = build()
            error = float(_relative_error(contender.as_result(contender.run()), expected))
            if error <= case.tolerance:
                row = {"status": "ok", "error": error, **_time(contender)}
            else:
                row = {"status": "wrong", "note": f"error {error:.2g}, above {case.tolerance:g}"}
        except ImportError as missing:
            row = {"status": "absent", "note": f"no {missing.name}"}
        except NotImplementedError as refusal:  # Among them `jaxops.UnsupportedError`.
            row = {"status": "absent", "note": one_line(refusal)}
        except Exception as failure:
            row = {"status": "failed", "note": one_line(failure)}
        contender = None  # type: ignore[assignment]  # Frees its buffers for the next.
        yield {"name": name, **row}


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


@jax.jit
def _relative_error(got: Any, expected: Any) -> jax.Array:
    if got.shape != expected.shape:
        raise ValueError(f"the result has shape {got.shape}; the reference has {expected.shape}")
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(got - expected).sum() / jnp.square(expected).sum())


def _time(contender: Contender) -> dict[str, float]:
    """Calls are queued back to back and waited for together, so that the device never waits for the host."""

    def one_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = contender.run()
        contender.wait(result)
        return (time.perf_counter() - start) / calls

    # The first calls are slow, and a short round times the wait more than the calls.
    calls = 1
    while min(one_round(calls), one_round(calls)) * calls < _ROUND_SECONDS and calls < 1024:
        calls *= 4
    seconds = [one_round(calls) for _ in range(_ROUNDS)]
    return {"seconds": statistics.median(seconds), "fastest": min(seconds), "slowest": max(seconds)}


def main(name: str | None = None) -> None:
    # Only reports go to the parent. Whatever a library prints goes to standard error.
    with os.fdopen(os.dup(1), "w", buffering=1) as reports:
        os.dup2(2, 1)
        try:
            for report in (
                measure(catalogue.cases(jax.default_backend())[name]()) if name else [describe_device()]
            ):
                print(json.dumps(report), file=reports)
        except Exception as failure:
            sys.exit(one_line(failure))


if __name__ == "__main__":
    main(*sys.argv[1:])
