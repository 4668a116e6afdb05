"""Formats the benchmark's results."""

from collections.abc import Sequence
from typing import Any

_COLUMNS = "  {:<30} {:>10} {:>7} {:>14} {:>11} {:>9}"
# The amount of work that a case states, the ceiling that bounds it, and the unit of its rate.
_RATES = (
    ("bytes", "ceiling/copy", 1e9, "GB/s"),
    ("flops", "ceiling/matmul", 1e12, "TFLOP/s"),
    ("tokens", "", 1, "tokens/s"),
)


def heading(device: dict[str, Any]) -> str:
    return (
        f"{device['kind']}, {device['cpu_cores']} CPU cores, jax {device['jax']}. "
        "* marks the automatic choice; 'relative' is time over the first row's.\n"
        + _COLUMNS.format("", "median", "spread", "rate", "of ceiling", "relative")
    )


def rows(case: dict[str, Any], cases: Sequence[dict[str, Any]]) -> str:
    lines = [f"{case['name']}: {case.get('sizes', '')}"]
    first = case["rows"][0].get("seconds")
    for row in case["rows"]:
        if row["status"] != "ok":
            lines.append(f"  {row['name']:<30} {row['status']}: {row['note']}")
            continue
        seconds, rate, share = row["seconds"], "", ""
        for work, ceiling, unit, label in _RATES:
            if case[work]:
                rate = f"{case[work] / seconds / unit:.4g} {label}"
                best = max((r for c in cases if c["name"] == ceiling for r in _rates(c, work)), default=None)
                share = f"{case[work] / seconds / best:.0%}" if best else ""
        spread = f"{(row['slowest'] - row['fastest']) / seconds:.0%}"
        relative = f"{seconds / first:.2f}x" if first else ""
        lines.append(_COLUMNS.format(row["name"], _duration(seconds), spread, rate, share, relative))
    return "\n".join(lines)


def _rates(case: dict[str, Any], work: str) -> list[float]:
    return [case[work] / row["seconds"] for row in case["rows"] if row["status"] == "ok"]


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
