"""The base of the parts of a cache."""

import dataclasses
from typing import ClassVar, Self, dataclass_transform

import jax

from jaxops._core.args.record import static
from jaxops._dispatch.export import serializable


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Node:
    """Each subclass is a frozen dataclass, and a pytree that `jax.export` can serialise."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]

    def __init_subclass__(cls) -> None:
        serializable(jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls)))

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)
