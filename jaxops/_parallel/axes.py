"""The labels of a call's flattened operands and results. `_core/args/record.py` says what they mean."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from jax import Array

from jaxops._core.args.record import GATHERED, WHOLE

FlatFunction = Callable[..., list[Array]]

_FIRST_MAPPED = 0x200  # The labels that `vmap` adds come after the anonymous ones.


def is_split(label: str) -> bool:
    return label not in WHOLE and label != GATHERED


def is_cache(labels: str) -> bool:
    return "l" in labels


def is_large(labels: str) -> bool:
    """Whether the array is a cache or holds keys, so that a copy of it could cost more than the call."""
    return "l" in labels or "s" in labels


@dataclasses.dataclass(frozen=True)
class Axes:
    """The labels of a function from arrays to a list of arrays."""

    operator: str
    names: tuple[str, ...]
    operands: tuple[str, ...]
    results: tuple[str, ...]
    written: int | None
    """The cache that the only result replaces."""
    mapped: str = ""
    """The labels that `vmap` has added, outermost first."""

    @classmethod
    def of(cls, operator: str, operands: dict[str, tuple[str, Array]], results: Sequence[str]) -> Self:
        sizes = [pair for labels, x in operands.values() for pair in zip(labels, x.shape, strict=False)]
        shared = {(label, 1) for label, size in sizes if size > 1 and is_split(label)}

        def complete(labels: str, x: Array) -> str:
            pairs = zip(labels.ljust(x.ndim, "d"), x.shape, strict=False)
            return "".join(GATHERED if pair in shared else pair[0] for pair in pairs) + labels[x.ndim :]

        found = {name: complete(*operand) for name, operand in operands.items()}
        caches = (i for i, name in enumerate(found) if f"={name}" in results and is_cache(found[name]))
        labels = tuple(found[result[1:]] if result.startswith("=") else result for result in results)
        return cls(operator, tuple(found), tuple(found.values()), labels, next(caches, None))

    def under_vmap(self, batched: Sequence[bool]) -> Self:
        label = chr(_FIRST_MAPPED + len(self.mapped))
        return dataclasses.replace(
            self,
            operands=tuple(label * b + labels for labels, b in zip(self.operands, batched, strict=True)),
            results=tuple(label + labels for labels in self.results),
            mapped=label + self.mapped,
        )
