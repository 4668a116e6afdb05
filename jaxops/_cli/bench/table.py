"""Formats the benchmark's results."""

from collections.abc import Sequence

from jaxops._cli.workers import Report

_COLUMNS = "  {} {:>10} {:>7} {:>14} {:>11} {:>9}"
# The amount of work that a case states, the ceiling that bounds it, and the unit of its rate.
_RATES = (
    ("bytes", "ceiling/copy", 1e9, "GB/s"),
    ("flops", "ceiling/matmul", 1e12, "TFLOP/s"),
    ("tokens", "", 1, "tokens/s"),
)


def heading(device: Report, width: int = 30) -> str:
    return (
        f"{device['kind']}, {device['cpu_cores']} CPU cores, jax {device['jax']}. "
        "* marks the automatic choice; 'relative' is time over the first row's.\n"
        + _COLUMNS.format(" " * width, "median", "spread", "rate", "of ceiling", "relative")
    )


def rows(case: Report, cases: Sequence[Report], width: int = 30) -> str:
    lines = [f"{case['name']}: {case.get('sizes', '')}"]
    first = case["rows"][0].get("seconds") if case["rows"] else None
    for row in case["rows"]:
        if row["status"] != "ok":
            lines.append(f"  {row['name']:<{width}} {row['status']}: {row['note']}")
            continue
        seconds, rate, share = row["seconds"], "", ""
        for work, ceiling, unit, label in _RATES:
            if case[work]:
                ceiling = "ceiling/read" if work == "bytes" and case.get("only_reads") else ceiling
                rate = f"{case[work] / seconds / unit:.4g} {label}"
                best = max((r for c in cases if c["name"] == ceiling for r in _rates(c, work)), default=None)
                share = f"{case[work] / seconds / best:.0%}" if best else ""
        spread = f"{(row['slowest'] - row['fastest']) / seconds:.0%}"
        relative = f"{seconds / first:.2f}x" if first else ""
        lines.append(
            _COLUMNS.format(row["name"].ljust(width), _duration(seconds), spread, rate, share, relative)
        )
    return "\n".join(lines)


def verdict(case: Report) -> str:
    """Of a sweep, whose first row has the default settings."""
    right = [row for row in case["rows"] if row["status"] == "ok"]
    if not right:
        return "  no setting gave a result" if case["rows"] else "  this case has no settings"
    best, default = min(right, key=lambda row: row["seconds"]), case["rows"][0]
    if best is default:
        return "  best: the defaults"
    if default["status"] != "ok":
        return f"  best: implementation={best['name']}"
    # Rounds that overlap do not show which is faster.
    doubt = "" if best["slowest"] < default["fastest"] else ", which is within the spread"
    gain = default["seconds"] / best["seconds"]
    return f"  best: implementation={best['name']}, {gain:.2f}x as fast as the defaults{doubt}"


def _rates(case: Report, work: str) -> list[float]:
    return [case[work] / row["seconds"] for row in case["rows"] if row["status"] == "ok"]


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
