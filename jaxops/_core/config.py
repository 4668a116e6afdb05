"""Finds the block sizes that a kernel runs with.

Each kernel has a frozen `Config` beside it, whose defaults are what ships, on a chip and in the interpreter
alike. A user changes a `setting` field with `Tuned`, and a test can replace a whole config.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax

from jaxops._core.target import Target

Config = TypeVar("Config")
Settings = dict[str, tuple[int, ...]]
"""The values that each setting may take."""
PORTABLE = "portable"
"""The setting that names, on Hopper, the kernels that every other NVIDIA card runs."""

_replacements = jax.make_user_context(())  # A user context is part of jit's cache key.


def setting(default: int | None, choices: tuple[int, ...]) -> Any:
    """A field of a config that `Tuned` sets by its name. `jaxops bench --tune` tries all the choices."""
    return dataclasses.field(default=default, metadata={"choices": choices})


def settings_of(kind: type) -> Settings:
    return {x.name: x.metadata["choices"] for x in dataclasses.fields(kind) if "choices" in x.metadata}


def config_for(kind: type[Config], target: Target) -> Config:
    config: Any = next((x for x in _replacements.value if type(x) is kind), kind())
    own = settings_of(kind)
    return dataclasses.replace(config, **{name: value for name, value in target.settings if name in own})


@contextlib.contextmanager
def using_configs(*configs: object) -> Iterator[None]:
    """Kernels traced inside take these in place of their defaults."""
    with _replacements(configs):
        yield
