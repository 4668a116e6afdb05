"""`jaxops check`. This process starts no back end: it deals the cases out to workers, and prints a table."""

import argparse
import contextlib
import queue
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jaxops
from jaxops._cli.check.catalogue import CASES, PORTABLE_CASES
from jaxops._cli.results import describe_device, matching, results_file
from jaxops._cli.workers import Report, Worker

_WORKER = "jaxops._cli.check.worker"
_MOST_WORKERS = 16
_WORKER_BYTES = 3 << 30  # The largest case's arrays, its reference's scratch and a CUDA context.
_COLUMNS = "{:<44}{:<6}{:<8}{:>9}{:>9}{:>9}"


def main(args: argparse.Namespace) -> int:
    names = select(CASES | PORTABLE_CASES, args.filters)
    if args.list:
        print(*names, sep="\n")
        return 0

    start, cases = time.monotonic(), list[Report]()
    with contextlib.closing(Worker.of_module(_WORKER)) as first:
        device = describe_device(first, args.timeout)
        if not device["hopper"]:
            names = select(CASES, args.filters)
        workers = [first, *(Worker.of_module(_WORKER) for _ in range(count_workers(device) - 1))]
        with results_file(args.json, device) as store, side_by_side(workers, names, args.timeout) as result:
            print(heading(device), flush=True)
            for name in names:
                cases.append(result(name))
                print(row(cases[-1]), flush=True)
                store(cases)
    print(summary(cases, time.monotonic() - start))
    return int(any(case["status"] != "ok" for case in cases))


def select(names: Iterable[str], filters: Sequence[str]) -> list[str]:
    return matching(names, filters, "check") if filters else list(names)


def count_workers(device: Report) -> int:
    """Compiling takes most of the time, so one for each core, as far as the device's memory goes."""
    if device["platform"] == "tpu":  # Only one process can hold a TPU.
        return 1
    return max(min(device["cpu_cores"] or 1, device["memory"] // _WORKER_BYTES, _MOST_WORKERS), 1)


@contextlib.contextmanager
def side_by_side(
    workers: Sequence[Worker], names: Sequence[str], timeout: float
) -> Iterator[Callable[[str], Report]]:
    """Starts the cases, and gives a function that waits for the result of one."""
    idle = queue.SimpleQueue[Worker]()
    for worker in workers:
        idle.put(worker)

    def run(name: str) -> Report:
        worker = idle.get()
        try:
            outcome = worker.run([name], timeout)
            if outcome.failure:
                return {"name": name, "status": "failed", "message": f"{outcome.failure}\n{outcome.log}"}
            if outcome.reports[0]["status"] == "failed":  # After some errors a GPU fails every later call.
                worker.stop()
            return {"name": name, **outcome.reports[0]}
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        # The decoders come last in the table. They take the longest, so they start first.
        order = sorted(names, key=lambda name: not name.startswith("decoder"))
        pending = {name: pool.submit(run, name) for name in order}
        yield lambda name: pending[name].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()


def heading(device: Report) -> str:
    versions = ", ".join(f"{name} {device[name]}" for name in ("jax", "jaxlib", "numpy", "python"))
    return (
        f"jaxops {jaxops.__version__}, {versions}\n"
        f"{device['kind']} ({device['runtime']}), {device['cpu_cores']} CPU cores, {device['system']}\n\n"
        + _COLUMNS.format("case", "runs", "result", "error", "limit", "seconds")
    )


def row(case: Report) -> str:
    figures = (("error", ".1e"), ("tolerance", ".1e"), ("seconds", ".1f"))
    shown = (format(case[name], style) if name in case else "" for name, style in figures)
    return _COLUMNS.format(case["name"], case.get("implementation", ""), case["status"], *shown).rstrip()


def summary(cases: Sequence[Report], seconds: float) -> str:
    """Why kernels were refused, each failure's whole message, and the count."""
    refusals = dict.fromkeys(case["refusal"] for case in cases if "refusal" in case)
    failures = [case for case in cases if case["status"] != "ok"]
    parts = [f"xla ran where {refusal}" for refusal in refusals]
    parts += [f"{case['name']}:\n{textwrap.indent(case['message'].strip(), '    ')}" for case in failures]
    parts.append(f"{len(cases) - len(failures)} passed, {len(failures)} failed, in {seconds:.0f} s")
    return "".join(f"\n{part}\n" for part in parts).rstrip()
