"""The block settings that a user may give an implementation, and the values that `bench --tune` tries."""

import dataclasses
import itertools
from typing import Any

from jaxops._core.config import PORTABLE, Settings
from jaxops._dispatch.operator import OPERATORS, Name, Operator

_TUNABLE = ("gpu", "tpu", "xla")


def tunable_operators(name: Name) -> dict[str, Settings]:
    """The settings of each forward pass that has any in this implementation. It loads the kernels."""
    found = {x.name: x.settings(name) for x in OPERATORS.values() if x.forward is None}
    return {operator: settings for operator, settings in found.items() if settings}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Tuned:
    """An implementation with block settings, to pass as `implementation=` or to `use_implementation`.

    Settings change the speed, and the order of sums at most. `jaxops bench --tune` finds the best ones.

    Examples:
        >>> jaxops.Tuned("gpu", stages=3, keys=64)
        Tuned('gpu', keys=64, stages=3)
    """

    _name: Name
    _settings: tuple[tuple[str, int], ...]

    def __init__(self, implementation: Name, /, **settings: int) -> None:
        if not isinstance(implementation, str) or implementation not in _TUNABLE:
            raise ValueError(f"implementation is {implementation!r}; only {_TUNABLE} have settings")
        tables = tunable_operators(implementation).values()
        for setting, value in settings.items():
            values = sorted({x for table in tables for x in table.get(setting, ())})
            if not values:
                known = sorted({name for table in tables for name in table})
                raise ValueError(f"{implementation!r} has no setting {setting}; it has {known}")
            if not isinstance(value, int) or value not in values:
                raise ValueError(f"{setting} is {value!r}; expected one of {values}")
        object.__setattr__(self, "_name", implementation)
        object.__setattr__(self, "_settings", tuple(sorted(settings.items())))

    def __repr__(self) -> str:
        return f"Tuned({', '.join([repr(self._name), *(f'{x}={value}' for x, value in self._settings)])})"


Implementation = Name | Tuned
"""What `implementation=` takes, besides None."""


def settings_for(
    tuned: Tuned, operator: Operator[Any, Any, Any], strict: bool
) -> tuple[tuple[str, int], ...]:
    """The settings of `tuned` that `operator` has. If `strict`, it must have them all."""
    table = operator.settings(tuned._name)
    found = tuple((setting, value) for setting, value in tuned._settings if value in table.get(setting, ()))
    if strict and found != tuned._settings:
        takes = table or "no settings"
        raise ValueError(f"implementation is {tuned}, but {operator.name} takes {takes} there")
    return found


def sweep(name: Name, operator: str) -> list[Tuned]:
    """Every combination of an operator's block settings."""
    table = {x: values for x, values in OPERATORS[operator].settings(name).items() if x != PORTABLE}
    if not table or operator == "lightning_indexer_grad":  # It accepts the forward pass's, and uses none.
        return []
    return [Tuned(name, **dict(zip(table, x, strict=True))) for x in itertools.product(*table.values())]
