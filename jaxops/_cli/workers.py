"""The processes in which `jaxops check` and `jaxops bench` run their cases.

A worker takes one job after another, so jax starts only once. One that crashes or hangs costs only its job,
and is replaced. Jobs and reports are lines of JSON.
"""

import contextlib
import faulthandler
import json
import os
import pathlib
import platform
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

import jax
import jaxlib
import numpy as np

import jaxops
from jaxops._core.target import find_target

Report = dict[str, Any]


class Outcome(NamedTuple):
    reports: list[Report]
    failure: str | None = None
    """Why the job did not end, in a line."""
    log: str = ""
    """All that the worker printed during a job that did not end."""

    @property
    def last_words(self) -> str:
        return ". ".join([self.failure or "", *self.log.splitlines()[-1:]])


class Worker:
    """The parent's side. The process starts with the first job."""

    def __init__(self, *command: str) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    @classmethod
    def of_module(cls, name: str) -> "Worker":
        return cls(sys.executable, "-m", name)

    def run(self, job: list[object], timeout: float) -> Outcome:
        """An empty job gets a description of the device."""
        if self._closed:
            return Outcome([], "the command has ended")
        process = self._process or self._start()
        assert process.stdin is not None
        deadline, reports = time.monotonic() + timeout, list[Report]()
        self._log.truncate(0)
        with contextlib.suppress(BrokenPipeError):  # It has died, which the end of its output will show.
            process.stdin.write(json.dumps(job).encode() + b"\n")
        try:
            while line := self._lines.get(timeout=max(deadline - time.monotonic(), 0)):
                if (report := json.loads(line)) is None:
                    return Outcome(reports)
                reports.append(report)
            status = process.wait()
            failure = f"exit status {status}" if status >= 0 else f"ended by {signal.Signals(-status).name}"
        except queue.Empty:
            failure = f"no result after {timeout} s"
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        self.stop()
        return Outcome(reports, failure, log)

    def close(self) -> None:
        """Another thread may be in `run`, or on its way there."""
        self._closed = True
        self.stop()

    def stop(self) -> None:
        """The next job starts a new process."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        # A bare checkout is not installed. Other workers and PyTorch need memory that jax would take at once.
        path = [
            str(pathlib.Path(jaxops.__file__).parent.parent),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "PYTHONPATH": os.pathsep.join(path)}
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._lines = queue.SimpleQueue[bytes]()
        self._process = subprocess.Popen(
            self._command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=env
        )
        threading.Thread(target=_forward_lines, args=(self._process.stdout, self._lines), daemon=True).start()
        return self._process


def _forward_lines(output: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    """An empty line marks the end. A crash can cut the last one short."""
    with output:
        for line in output:
            if line.endswith(b"\n"):
                lines.put(line)
    lines.put(b"")


def serve(reports_of: Callable[..., Iterable[Report]]) -> None:
    """The worker's side. Only reports go to the parent; whatever a library prints goes to standard error."""
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too, which ends the command.
    with os.fdopen(os.dup(1), "w", buffering=1) as parent:
        os.dup2(2, 1)
        for job in map(json.loads, sys.stdin):
            for report in reports_of(*job) if job else [_describe_device()]:
                print(json.dumps(report), file=parent)
            print(json.dumps(None), file=parent)


def _describe_device() -> Report:
    device = jax.devices()[0]
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "hopper": find_target().is_hopper,
        "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory": (device.memory_stats() or {}).get("bytes_limit") or host_memory,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "runtime": " ".join(device.client.platform_version.split()),
    }
