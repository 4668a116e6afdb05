"""Finds a checkpoint's safetensors files as transformers does, and says where in them each tensor lies."""

import glob
import json
import math
import os
import pathlib
import reprlib
from typing import NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import NDArray

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F32": jnp.float32,
    "BF16": jnp.bfloat16,
    "F16": jnp.float16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "U8": jnp.uint8,
}


class Stored(NamedTuple):
    """One tensor in its file. safetensors cannot give NumPy the fp8 types, so its bytes are read here."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    path: pathlib.Path
    offset: int

    def read(self) -> NDArray[np.number]:
        flat = np.fromfile(
            self.path, np.dtype(_DTYPES[self.dtype]), math.prod(self.shape), offset=self.offset
        )
        return flat.reshape(self.shape)


def fetch(description: files.Folder) -> files.Folder:
    """A folder with the model's weights, from the one that `files.fetch_description` gave."""

    def with_files(*names: str) -> files.Folder:
        return description.with_files(["config.json", *map(glob.escape, names)])

    for name in _sources(description):
        folder = with_files(name)
        if (folder.path / name).exists():
            shards = set(_read_weight_map(folder.path / name).values())
            return with_files(name, *shards) if shards else folder
    return folder


def locate(model: files.Folder) -> dict[str, Stored]:
    """Every tensor by its key. One that is in several shards comes from the one in `weight_map`."""
    folder, names = model.path, _sources(model)
    source = next((name for name in names if os.path.lexists(folder / name)), None)
    if source is None:
        raise CommandError(
            f"the model has no {' or '.join(names)} (looked in {folder}); only safetensors weights are read"
        )
    weight_map = _read_weight_map(folder / source)
    tensors: dict[str, Stored] = {}
    for name in sorted(set(weight_map.values())) or [source]:
        for tensor in _read_header(folder / name):
            if tensor.key not in tensors or weight_map.get(tensor.key) == name:
                tensors[tensor.key] = tensor
    return tensors


def _sources(folder: files.Folder) -> list[str]:
    """The files that may hold the weights or their index. The first that exists counts."""
    named = folder.config.get("transformers_weights")
    if named is None:
        return [_SINGLE, _INDEX]
    if not _is_inside(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
        raise CommandError(
            f"config.json has transformers_weights={reprlib.repr(named)}; expected a safetensors file "
            "or an index of them, in the model's folder"
        )
    return [named]


def _is_inside(name: object) -> TypeGuard[str]:
    """Whether this names a file in the model's folder."""
    if not isinstance(name, str) or not name.isprintable():
        return False
    return not pathlib.PurePath(name).anchor and ".." not in pathlib.PurePath(name).parts


def _read_weight_map(source: pathlib.Path) -> dict[str, str]:
    """Each tensor's shard, if `source` is an index."""
    if source.suffix != ".json":
        return {}
    weight_map = files.read_json(source).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(map(_is_inside, weight_map.values())):
        raise CommandError(
            f"{source} has weight_map={reprlib.repr(weight_map)}; expected a file in the model's folder "
            "for each tensor"
        )
    return weight_map


def _read_header(path: pathlib.Path) -> list[Stored]:
    files.check_readable(path)
    try:
        # This checks the header, and that the file is as long as that says.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise CommandError(f"cannot read the weights in {path}: {error}") from None
    header.pop("__metadata__", None)
    return [
        Stored(key, entry["dtype"], tuple(entry["shape"]), path, start + entry["data_offsets"][0])
        for key, entry in header.items()
    ]
