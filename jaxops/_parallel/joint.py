"""Tells an implementation which mesh axes divide the heads or the slots that it joins across devices."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from jaxops._core.args.record import JOINT, POSITIONS

_joined = jax.make_user_context(())  # Pairs of a label and a mesh axis.


def joint_axes() -> dict[str, tuple[Any, ...]]:
    """The mesh axes that divide each label in `JOINT`, and a page's slots, in the call being traced."""
    labels = (*JOINT, POSITIONS)
    return {label: tuple(name for owner, name in _joined.value if owner == label) for label in labels}


def joining(split: Mapping[str, tuple[Any, ...]]) -> contextlib.AbstractContextManager[Any]:
    """Adds to `joint_axes`. A mesh with explicit and automatic axes divides a call once for each kind."""
    added = tuple((label, name) for label, names in split.items() for name in names)
    return _joined(tuple(dict.fromkeys(_joined.value + added))) if added else contextlib.nullcontext()
