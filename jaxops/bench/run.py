"""`jaxops bench`. This process starts no back end, since each worker needs the device to itself."""

import argparse
import contextlib
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import jaxops
from jaxops._cli import CommandError
from jaxops.bench import catalogue, table

_WORKER = (sys.executable, "-m", "jaxops.bench.worker")


def main(args: argparse.Namespace) -> int:
    reports, failure = _run_worker(_WORKER, args.timeout)
    if failure:
        raise CommandError(f"cannot start jax: {failure}")
    device = reports[0]
    names = select(list(catalogue.cases(device["platform"])), args.filters, args.list)
    if args.list:
        print(*names, sep="\n")
        return 0

    results: dict[str, Any] = {"format": 1, "jaxops": jaxops.__version__, "device": device, "cases": []}
    width = 48 if args.tune else 30
    with _create(args.json) if args.json else contextlib.nullcontext() as file:
        print(table.heading(device, width), flush=True)
        for name in names:
            results["cases"].append(
                {"name": name, **run_case((*_WORKER, name, *["--tune"] * args.tune), args.timeout)}
            )
            print(table.rows(results["cases"][-1], results["cases"], width), flush=True)
            if args.tune and name not in catalogue.CEILINGS:
                print(table.verdict(results["cases"][-1]), flush=True)
            if file:  # After every case, so that an interrupted run keeps what it has.
                file.seek(0)
                print(json.dumps(results, indent=1), file=file, flush=True)
    rows = [row for case in results["cases"] for row in case["rows"]]
    ours_failed = any(
        row["name"].startswith("jaxops") and row["status"] in ("wrong", "failed") for row in rows
    )
    return int(ours_failed)


def select(names: Sequence[str], filters: Sequence[str], everything: bool = False) -> list[str]:
    """The cases to run. The ceilings always do, since the others are shown as shares of them."""
    for text in filters:
        if not any(text in name for name in names):
            raise CommandError(f"no case's name contains {text!r}; `jaxops bench --list` shows them")
    if filters:
        return [name for name in names if name in catalogue.CEILINGS or any(text in name for text in filters)]
    return [name for name in names if everything or name not in catalogue.ON_REQUEST]


def _create(path: str) -> Any:
    try:
        return open(path, "x", encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot create --json {path}: {error.strerror}") from None


def run_case(command: Sequence[str], timeout: float) -> dict[str, Any]:
    """What a worker reported, with a failed row for whatever it was running if it crashed or hung."""
    reports, failure = _run_worker(command, timeout)
    rows = [report for report in reports if "name" in report]
    if failure:
        running = reports[-1].get("running") if reports else None
        rows.append({"name": running or "jaxops set-up", "status": "failed", "note": failure})
    return {**(reports[0] if reports else {}), "rows": rows}


def _run_worker(command: Sequence[str], timeout: float) -> tuple[list[dict[str, Any]], str | None]:
    # A bare checkout is not installed, and PyTorch needs device memory that jax would take at the start.
    path = [str(pathlib.Path(jaxops.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "PYTHONPATH": os.pathsep.join(path)}
    try:
        done = subprocess.run(command, capture_output=True, timeout=timeout, env=env)
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        output, failure = done.stdout, " ".join([f"exit status {done.returncode}.", *last_words])
        failure = failure if done.returncode else ""
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"no result after {timeout} s"
    return [json.loads(line) for line in output.split(b"\n")[:-1]], failure or None
