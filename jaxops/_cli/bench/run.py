"""`jaxops bench`. This process starts no back end, since its worker needs the device to itself."""

import argparse
import contextlib
from collections.abc import Sequence

from jaxops._cli.bench import catalogue, table
from jaxops._cli.results import describe_device, matching, results_file
from jaxops._cli.workers import Outcome, Report, Worker


def main(args: argparse.Namespace) -> int:
    with contextlib.closing(Worker.of_module("jaxops._cli.bench.worker")) as worker:
        device = describe_device(worker, args.timeout)
        names = select(list(catalogue.cases(device["platform"])), args.filters, args.list)
        if args.list:
            print(*names, sep="\n")
            return 0

        cases, width = list[Report](), 48 if args.tune else 30
        with results_file(args.json, device) as store:
            print(table.heading(device, width), flush=True)
            for name in names:
                cases.append({"name": name, **run_case(worker, name, args.tune, args.timeout)})
                print(table.rows(cases[-1], cases, width), flush=True)
                if args.tune and name not in catalogue.CEILINGS:
                    print(table.verdict(cases[-1]), flush=True)
                store(cases)
    rows = [row for case in cases for row in case["rows"]]
    return int(any(row["name"].startswith("jaxops") and row["status"] in ("wrong", "failed") for row in rows))


def select(names: Sequence[str], filters: Sequence[str], everything: bool = False) -> list[str]:
    """The cases to run. The ceilings always do, since the others are shown as shares of them."""
    if filters:
        wanted = {*catalogue.CEILINGS, *matching(names, filters, "bench")}
        return [name for name in names if name in wanted]
    return [name for name in names if everything or name not in catalogue.ON_REQUEST]


def run_case(worker: Worker, name: str, tune: bool, timeout: float) -> Report:
    """What the worker reported, with a failed row for whatever it was running if it crashed or hung."""
    outcome = worker.run([name, tune, True], timeout)
    if _blames_nobody(outcome):
        worker.stop()
        outcome = worker.run([name, tune, False], timeout)
    reports = outcome.reports
    rows = [report for report in reports if "name" in report]
    if outcome.failure:
        running = reports[-1].get("running") if reports else None
        rows.append({"name": running or "jaxops set-up", "status": "failed", "note": outcome.last_words})
    if any(row["status"] == "failed" for row in rows):  # After some errors a GPU fails every later call.
        worker.stop()
    return {**(reports[0] if reports else {}), "rows": rows}


def _blames_nobody(outcome: Outcome) -> bool:
    """Whether the case failed while its contenders were built side by side, or might fit without them."""
    if outcome.failure and len(outcome.reports) == 1:
        return True
    return any("RESOURCE_EXHAUSTED" in report.get("note", "") for report in outcome.reports)
