"""Opens a checkpoint's safetensors files, and says which of them holds each tensor."""

import contextlib
import os
import pathlib
import reprlib
from collections.abc import Iterator
from typing import Any

import safetensors

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files

Owners = dict[str, Any]
"""The open file for each tensor's name."""

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def sources(folder: pathlib.Path) -> list[pathlib.Path]:
    """The single file and the index of shards, of those that exist, in transformers' order of preference."""
    found = [folder / name for name in (_SINGLE, _INDEX) if os.path.lexists(folder / name)]
    if not found:
        raise CommandError(
            f"the model has no {_SINGLE} or {_INDEX} (looked in {folder}); only safetensors weights are read"
        )
    return found


@contextlib.contextmanager
def opened(source: pathlib.Path) -> Iterator[Owners]:
    """The tensors of one of `sources`. One that is in several shards comes from the one in `weight_map`."""
    weight_map = _read_weight_map(source) if source.name == _INDEX else {}
    owners: Owners = {}
    with contextlib.ExitStack() as stack:
        for name in sorted(set(weight_map.values())) or [source.name]:
            file = stack.enter_context(_open(source.parent / name))
            for key in file.keys():  # noqa: SIM118 (The file is not iterable.)
                if key not in owners or weight_map.get(key) == name:
                    owners[key] = file
        yield owners


def _read_weight_map(index: pathlib.Path) -> dict[str, str]:
    weight_map = files.read_json(index).get("weight_map")
    names = weight_map.values() if isinstance(weight_map, dict) else ()
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise CommandError(
            f"{index} has weight_map={reprlib.repr(weight_map)}; expected a file's name for each tensor"
        )
    return dict(weight_map or {})


def _open(path: pathlib.Path) -> Any:
    files.check_readable(path)
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise CommandError(f"cannot read the weights in {path}: {error}") from None
