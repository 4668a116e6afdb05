"""Runs tiers of the tests, each in the environments that it needs. make sets those up.

python -m tests.tiers.suites --tier rest --shard 7/60 [PYTEST ARGUMENTS]
"""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.tiers.plugin import TIERS, parse_shard, parse_tiers

ROOT = pathlib.Path(__file__).parents[2]
RECORDS = ROOT / ".test-all"


def files(pattern):
    return [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob(pattern))]


class Suite(NamedTuple):
    name: str
    environment: str
    """The start of a make target that ends in `-python`, and its variables."""
    arguments: list[str]
    older: int | None = None
    """Numbers the older jax versions. On those, the cases of `test` and `ci` count as the rest.

    Their cases may skip, since an older jax cannot interpret the kernels.
    """


GPU_COMPILER = [*files("tests/compile/test_gpu*.py"), "tests/compile/test_sweep.py", "tests/frameworks"]
SUITES = [
    Suite("newest jax", "newest", ["tests"]),
    # The TPU kernels' digests hold for this jax alone.
    Suite("the GPU compiler", "pinned", [*GPU_COMPILER, "tests/compile/test_digests.py"]),
    Suite("the TPU compiler", "tpu", files("tests/compile/test_tpu*.py")),
    Suite("jax 0.11.2", "pinned JAX=0.11.2 VERSIONS=3.12", ["tests"], older=0),
    Suite("jax 0.11.2, the GPU compiler", "pinned JAX=0.11.2 VERSIONS=3.12", GPU_COMPILER, older=0),
    Suite("jax 0.11.0, the GPU compiler", "pinned JAX=0.11.0", [*GPU_COMPILER, "-k", "test_h100"], older=1),
    Suite("jax 0.10.2", "pinned JAX=0.10.2 VERSIONS=3.11", ["tests"], older=2),
]
_OLDER_VERSIONS = len({suite.older for suite in SUITES} - {None})


def selection(suite, tiers, shard, shards):
    """pytest's arguments for a suite's part in a run, or None. A shard has one of the older versions."""
    if suite.older is None:
        return ["--tier", ",".join(tiers), "--shard", f"{shard + 1}/{shards}", "--no-skips"]
    own_shards = range(suite.older % shards, shards, _OLDER_VERSIONS)
    if "rest" not in tiers or shard not in own_shards:
        return None
    return ["--tier", "test,ci", "--shard", f"{own_shards.index(shard) + 1}/{len(own_shards)}"]


def libtpu_is_offered():
    """Some package indexes refuse it. pip answers the same if it cannot reach the index."""
    asked = subprocess.run([sys.executable, "-m", "pip", "index", "versions", "libtpu"], capture_output=True)
    return b"No matching distribution found for libtpu" not in asked.stderr


def run(suite, arguments):
    """Returns the verdict."""
    if suite.environment == "tpu" and not libtpu_is_offered():
        return "NOT RUN: the package index offers no libtpu"
    target, *variables = suite.environment.split()
    make = ["make", "--no-print-directory", "--silent", f"{target}-python", *variables]
    python = subprocess.run(
        make, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()[-1]
    # A compiler that hangs or aborts loses only its own case. Executing a whole model's PTX takes minutes.
    workers = ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal", "-o", "faulthandler_timeout=1800"]
    command = [*python.split(), "-m", "pytest", *workers, *arguments]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cpu"}).returncode
    return "passed" if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) else "FAILED"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tier", type=parse_tiers, default=TIERS)
    parser.add_argument("--shard", type=parse_shard, default=(0, 1))
    parser.add_argument("--resume", action="store_true", help="leave out what passed in the last run")
    args, for_pytest = parser.parse_known_args()
    if not args.resume:
        shutil.rmtree(RECORDS, ignore_errors=True)
    RECORDS.mkdir(exist_ok=True)
    verdicts = {}
    for suite in SUITES:
        if chosen := selection(suite, args.tier, *args.shard):
            print(f"\n-- {suite.name}", flush=True)
            record = f"--record={RECORDS / suite.name}"
            verdicts[suite.name] = run(suite, [*suite.arguments, *chosen, record, *for_pytest])
    print(*(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    return "FAILED" in verdicts.values()


if __name__ == "__main__":
    sys.exit(main())
