"""The block settings that a user may give an implementation, and the values that `bench --tune` tries."""

import dataclasses
import itertools
from typing import Literal

Name = Literal["gpu", "tpu", "xla", "reference"]

_Table = dict[str, tuple[int, ...]]
_STEP: _Table = {"elements": (1 << 18, 1 << 19, 1 << 20)}
_RESIDENT: _Table = {"resident": (0, 1)}
_SCORING: _Table = {"stages": (2, 3, 4), "waves": (4, 8, 16)}
_KEYS: _Table = {"keys": (512, 2048, 8192)}
_GATHERED: _Table = {"elements": (1 << 18, 1 << 20, 1 << 22, 1 << 26)}

SETTINGS: dict[str, dict[str, _Table]] = {
    "gpu": {
        "paged_attention": {"keys": (64, 128), "stages": (2, 3, 4), "waves": (1, 2, 4)},
        "paged_cache_load": {"keys": (16, 32, 64)},
        "lightning_indexer": _SCORING,
        "paged_lightning_indexer": _SCORING,
        "top_k": {"waves": (1, 2, 4, 8)},
        "sparse_attention": {"queries": (256, 1024, 4096)},
        "paged_sparse_attention": {"waves": (1, 2, 4)},
        "quant_rms_norm": {"elements": (4096, 8192)},
        "sum": {"waves": (8, 16, 32, 64)},
    },
    "tpu": {
        "paged_attention": _STEP,
        "paged_cache_load": _STEP,
        "quant_rms_norm": _STEP,
        "sum": _STEP,
        "sparse_attention": _RESIDENT,
        "indexer_kl_loss": _RESIDENT,
    },
    "xla": {
        "paged_attention": {"keys": (128, 256, 512, 1024, 4096)},
        "lightning_indexer": _KEYS,
        "paged_lightning_indexer": _KEYS,
        "sparse_attention": _GATHERED,
        "paged_sparse_attention": _GATHERED,
        "indexer_kl_loss": _GATHERED,
    },
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Tuned:
    """An implementation with block settings, to pass as `implementation=` or to `use_implementation`.

    Settings change the speed, and the order of sums at most. `jaxops bench --tune` finds the best ones.

    Example:
        >>> jaxops.Tuned("gpu", stages=3, keys=64)
        Tuned('gpu', keys=64, stages=3)
    """

    _name: Name
    _settings: tuple[tuple[str, int], ...]

    def __init__(self, implementation: Name, /, **settings: int) -> None:
        if not isinstance(implementation, str) or implementation not in SETTINGS:
            raise ValueError(f"implementation is {implementation!r}; only {tuple(SETTINGS)} have settings")
        tables = SETTINGS[implementation].values()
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


def settings_for(tuned: Tuned, operator: str, strict: bool) -> tuple[tuple[str, int], ...]:
    """Those that `operator` has. A backward pass has its forward pass's."""
    table = SETTINGS[tuned._name].get(operator.removesuffix("_grad"), {})
    found = tuple((setting, value) for setting, value in tuned._settings if value in table.get(setting, ()))
    if strict and found != tuned._settings:
        raise ValueError(f"implementation is {tuned}, but {operator} takes {table or 'no settings'} there")
    return found


def sweep(name: Name, operator: str) -> list[Tuned]:
    """Every combination of an operator's settings."""
    table = SETTINGS[name].get(operator.removesuffix("_grad"))
    if not table or operator == "lightning_indexer_grad":
        return []
    return [Tuned(name, **dict(zip(table, x, strict=True))) for x in itertools.product(*table.values())]
