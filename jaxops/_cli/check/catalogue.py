"""Every case, by name. Nothing here starts a back end.

Each operator has a `plain` case, which runs inside callers' programs, an `odd` one whose sizes fit no tile,
and `long` ones that cross its chunks of queries and its splits of keys.
"""

from jaxops._cli.check import decoder, serving, training
from jaxops._cli.check.callers import inside_callers
from jaxops._cli.check.case import Case

OPERATORS = serving.CASES | training.CASES


def _of_operator(cases: dict[str, Case]) -> dict[str, Case]:
    return {name: case for name, case in cases.items() if name != "plain"} | inside_callers(cases["plain"])


CASES = {
    f"{operator}/{name}": case
    for operator in OPERATORS
    for name, case in _of_operator(OPERATORS[operator]).items()
} | decoder.CASES
