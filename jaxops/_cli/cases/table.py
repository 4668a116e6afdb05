"""Finds every record of `Cases` in this folder."""

import importlib
import pkgutil

from jaxops._cli import cases
from jaxops._cli.cases.record import Cases


def _records_in(module: str) -> list[Cases]:
    members = vars(importlib.import_module(f"{cases.__name__}.{module}")).values()
    return [member for member in members if isinstance(member, Cases)]


_MODULES = [x.name for x in pkgutil.iter_modules(cases.__path__) if f"{cases.__name__}.{x.name}" != __name__]
FAMILIES = {module: records for module in _MODULES if (records := _records_in(module))}
"""The records, by the name of their file."""
RECORDS = [record for records in FAMILIES.values() for record in records]
