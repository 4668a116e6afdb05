"""The labels of a call's flattened operands and results. `_core/args/record.py` says what they mean."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from jax import Array

from jaxops._core.args.record import GATHERED, POSITIONS, WHOLE
from jaxops._parallel.ring import Travel

FlatFunction = Callable[..., list[Array]]

_FIRST_MAPPED = 0x200  # The labels that `vmap` adds come after the anonymous ones.


def is_split(label: str) -> bool:
    return label not in WHOLE and label != GATHERED


def is_cache(labels: str) -> bool:
    return "l" in labels or "p" in labels


def is_large(labels: str) -> bool:
    """Whether the array is a cache or holds keys, so that a copy of it could cost more than the call."""
    return is_cache(labels) or POSITIONS in labels


def has_slots(labels: str) -> bool:
    """Whether the array is a pool whose positions are the slots of its pages, which devices may share."""
    return "lp" in labels


def holds_keys(labels: str) -> bool:
    """Whether the array holds keys outside a cache, which may come sharded by position."""
    return POSITIONS in labels and not is_cache(labels)


@dataclasses.dataclass(frozen=True)
class Axes:
    """The labels of a function from arrays to a list of arrays."""

    operator: str
    names: tuple[str, ...]
    operands: tuple[str, ...]
    results: tuple[str, ...]
    models: tuple[int | None, ...]
    """For each result, the operand that it is laid out like, if there is one."""
    mapped: str = ""
    """The labels that `vmap` has added, outermost first."""
    travel: Travel | None = None
    """Set if the function can work on shards of the keys, which it then sends between the devices itself."""

    @classmethod
    def of(
        cls,
        operator: str,
        operands: dict[str, tuple[str, Array]],
        results: Sequence[str],
        travel: Travel | None = None,
    ) -> Self:
        sizes = [pair for labels, x in operands.values() for pair in zip(labels, x.shape, strict=False)]
        shared = {(label, 1) for label, size in sizes if size > 1 and is_split(label)}

        def complete(labels: str, x: Array) -> str:
            pairs = zip(labels.ljust(x.ndim, "d"), x.shape, strict=False)
            return "".join(GATHERED if pair in shared else pair[0] for pair in pairs) + labels[x.ndim :]

        found = {name: complete(*operand) for name, operand in operands.items()}
        models = tuple(
            list(found).index(result[1:]) if result.startswith("=") else None for result in results
        )
        labels = tuple(found[result[1:]] if result.startswith("=") else result for result in results)
        return cls(operator, tuple(found), tuple(found.values()), labels, models, travel=travel)

    @property
    def written(self) -> int | None:
        """The cache that the only result replaces."""
        return next((i for i in self.models if i is not None and is_cache(self.operands[i])), None)

    def under_vmap(self, batched: Sequence[bool]) -> Self:
        label = chr(_FIRST_MAPPED + len(self.mapped))
        return dataclasses.replace(
            self,
            operands=tuple(label * b + labels for labels, b in zip(self.operands, batched, strict=True)),
            results=tuple(label + labels for labels in self.results),
            mapped=label + self.mapped,
        )
