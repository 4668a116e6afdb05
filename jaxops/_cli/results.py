"""What `jaxops check` and `jaxops bench` share: choosing cases, and the file of results."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence

import jaxops
from jaxops._cli.workers import Report, Worker
from jaxops._models.errors import CommandError


def describe_device(worker: Worker, timeout: float) -> Report:
    outcome = worker.run([], timeout)
    if outcome.failure:
        raise CommandError(f"cannot start jax: {outcome.last_words}")
    return outcome.reports[0]


def matching(names: Iterable[str], filters: Sequence[str], command: str) -> list[str]:
    """The names that contain one of the filters. A filter that matches none is a mistake."""
    found = [name for name in names if any(text in name for text in filters)]
    for text in filters:
        if not any(text in name for name in found):
            raise CommandError(f"no case's name contains {text!r}; `jaxops {command} --list` shows them")
    return found


@contextlib.contextmanager
def results_file(path: str | None, device: Report) -> Iterator[Callable[[list[Report]], None]]:
    """Gives a function that stores the cases so far, so that an interrupted run keeps what it has."""
    if path is None:
        yield lambda _: None
        return
    try:
        file = open(path, "x", encoding="utf-8")  # noqa: SIM115
    except OSError as error:
        raise CommandError(f"cannot create --json {path}: {error.strerror}") from None

    def store(cases: list[Report]) -> None:
        results = {"format": 1, "jaxops": jaxops.__version__, "device": device, "cases": cases}
        file.seek(0)
        try:
            print(json.dumps(results, indent=1), file=file, flush=True)
        except OSError as error:
            raise CommandError(f"cannot write --json {path}: {error.strerror}") from None

    try:
        store([])
        yield store
    finally:
        with contextlib.suppress(OSError):  # It would repeat the failed write.
            file.close()
