"""The check's cases, by name: the operators' rows, each `plain` one inside callers, and the decoders."""

from jaxops._cli.cases.table import RECORDS
from jaxops._cli.check import decoder
from jaxops._cli.check.callers import inside_callers
from jaxops._cli.check.case import Case
from jaxops._dispatch import operator as records

OPERATORS = {
    record.operator: {name: Case.of(call) for name, call in record.checked.items()}
    for record in RECORDS
    if record.checked
}


def _of_operator(cases: dict[str, Case]) -> dict[str, Case]:
    return {name: case for name, case in cases.items() if name != "plain"} | inside_callers(cases["plain"])


CASES = {
    f"{operator}/{name}": case
    for operator in OPERATORS
    for name, case in _of_operator(OPERATORS[operator]).items()
} | decoder.CASES

# Hopper has kernels of its own, so there the ones that every other card takes are checked too.
PORTABLE_CASES = {
    f"{operator}/{name}/portable": case
    for operator, cases in OPERATORS.items()
    if records.OPERATORS[operator].multiplies
    for name, case in cases.items()
}
