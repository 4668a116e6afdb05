"""Runs a case of `jaxops bench` in this process."""

from jaxops._cli.bench import worker


def statuses(case):
    """For each contender, whether it ran and agreed with the reference."""
    return {row["name"]: row["status"] for row in worker.measure(case) if "name" in row}
