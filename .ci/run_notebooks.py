"""Executes the notebooks from top to bottom, each in a new kernel. Any error in a cell fails the run."""

import argparse
import concurrent.futures
import functools
import pathlib
import sys
import tempfile
import time

import nbclient
import nbformat
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from traitlets.config import Config

FOLDER = pathlib.Path(__file__).resolve().parent.parent / "notebooks"
CELL_SECONDS = 600


def execute(path: pathlib.Path, write: bool) -> bool:
    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    options = {"timeout": CELL_SECONDS, "record_timing": False, "coalesce_streams": True}
    try:
        with tempfile.TemporaryDirectory() as sockets:  # Unlike ports, no other user can reach these.
            config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
            resources = {"metadata": {"path": FOLDER}}
            nbclient.NotebookClient(notebook, config=config, resources=resources, **options).execute()
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        print(f"{path.name} failed:\n{error}", file=sys.stderr, flush=True)
        return False
    if write:
        draft = path.with_suffix(".tmp")
        nbformat.write(notebook, draft)
        draft.replace(path)
    print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="FILTER", help="only those whose names contain one")
    parser.add_argument("--write", action="store_true", help="replace the stored outputs of those that pass")
    parser.add_argument("--jobs", type=int, default=1, help="how many at once; several disturb the timings")
    args = parser.parse_args()
    paths = sorted(FOLDER.glob("*.ipynb"))
    for text in args.filters:
        if not any(text in path.name for path in paths):
            parser.error(f"no notebook's name contains {text!r}")
    paths = [path for path in paths if any(text in path.name for text in args.filters or [""])]
    with concurrent.futures.ProcessPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(functools.partial(execute, write=args.write), paths))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
