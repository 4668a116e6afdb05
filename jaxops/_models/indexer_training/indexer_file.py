"""The file of a trained indexer. docs/contributing/formats.md defines it; every format must stay readable."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from jaxops._models import decoder
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files
from jaxops._models.indexer import Indexer, Weights, count_heads, shapes

FORMAT = 1
_KEY = "jaxops.indexer"
_MODEL_SIZES = ("layers", "width", "hidden", "heads", "kv_heads", "head_dim", "vocabulary")
_SAMPLE = "model_sample"
_CHECKSUM = "sha256"
_SAMPLE_TOLERANCE = 0.01  # Rounding to bfloat16 moves a weight by up to 0.4%.


@dataclasses.dataclass(frozen=True)
class Stored:
    path: str
    indexer: Indexer
    model_name: str
    model_sample: NDArray[np.float32]

    def check_weights(self, model: decoder.Model, model_name: str) -> None:
        """Refuses another model of the same sizes. The same one passes under any name and in any dtype."""
        distances = np.linalg.norm(_sample(model) - self.model_sample, axis=1)
        if not (distances <= _SAMPLE_TOLERANCE * np.linalg.norm(self.model_sample, axis=1)).all():
            raise _another_model(
                self.path, self.model_name, model_name, "has the same sizes but other weights"
            )


def encode(indexer: Indexer, model: decoder.Model, model_name: str, length: int) -> bytes:
    folder = os.path.expanduser(model_name)
    description = {
        "format": FORMAT,
        # A folder's path means nothing to whoever gets the file.
        "model": os.path.basename(os.path.abspath(folder)) if os.path.isdir(folder) else model_name,
        "model_sizes": {name: getattr(model.config, name) for name in _MODEL_SIZES},
        "heads": count_heads(indexer.layers[0]),
        "top_k": indexer.top_k,
        "length": length,
    }
    tensors = {name: np.stack([getattr(x, name) for x in indexer.layers]) for name in Weights._fields}
    tensors[_SAMPLE] = _sample(model)
    description[_CHECKSUM] = _checksum(description, tensors)
    return safetensors.numpy.save(tensors, {_KEY: json.dumps(description)})


def read(path: str, config: decoder.Config, model_name: str) -> Stored:
    """Needs only the model's config, so that most wrong files are refused before its weights are fetched."""
    files.check_readable(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = _read_description(path, file.metadata() or {})
            for name in _MODEL_SIZES:
                if (ours := getattr(config, name)) != (theirs := description["model_sizes"].get(name)):
                    raise _another_model(
                        path, description["model"], model_name, f"has {name}={ours}, not {theirs}"
                    )
            expected = shapes(config, description["heads"]) | {_SAMPLE: (config.width,)}
            tensors = {
                name: _read_tensor(path, file, name, (config.layers, *shape))
                for name, shape in expected.items()
            }
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise CommandError(f"{path} is cut short, or is not a safetensors file ({error})") from None
    _check_whole(path, description, tensors)
    layers = [
        Weights(*(jnp.asarray(tensors[name][i]) for name in Weights._fields)) for i in range(config.layers)
    ]
    return Stored(path, Indexer(layers, description["top_k"]), description["model"], tensors[_SAMPLE])


def _read_description(path: str, metadata: dict[str, str]) -> files.Json:
    if _KEY not in metadata:
        raise CommandError(f"{path} holds tensors, but not an indexer from `jaxops train-indexer`")
    try:
        description = dict(json.loads(metadata[_KEY]))
    except (ValueError, TypeError, RecursionError):
        raise CommandError(f"{path} is damaged: its description is not a JSON object") from None

    def field(name: str, kind: type) -> Any:
        if type(value := description.get(name)) is not kind or (isinstance(value, int) and value < 1):
            raise CommandError(f"{path} is damaged: its description has {name}={value!r}")
        return value

    # This comes first, since a newer format may have other fields.
    if (version := field("format", int)) > FORMAT:
        raise CommandError(
            f"{path} has format {version}, and this jaxops reads up to {FORMAT}; upgrade jaxops"
        )
    for name, kind in (("model", str), ("model_sizes", dict), ("heads", int), ("top_k", int)):
        field(name, kind)
    return description


def _read_tensor(
    path: str, file: safetensors.safe_open, name: str, shape: tuple[int, ...]
) -> NDArray[np.float32]:
    stored = file.get_slice(name) if name in set(file.keys()) else None
    if stored is None or (stored.get_dtype(), tuple(stored.get_shape())) != ("F32", shape):
        raise CommandError(f"{path} is damaged: it has no float32 tensor {name} of shape {list(shape)}")
    if not np.isfinite(tensor := file.get_tensor(name)).all():
        raise CommandError(f"{path} is damaged: {name} holds numbers that are not finite")
    return tensor


def _check_whole(path: str, description: files.Json, tensors: dict[str, NDArray[np.float32]]) -> None:
    advice = "copy it again, or train a new one"
    if _CHECKSUM in description:
        if description[_CHECKSUM] != _checksum(description, tensors):
            raise CommandError(f"{path} is damaged: its checksum does not match; {advice}")
    elif not tensors["projection"][-1, -1].any():  # The file ends with this row, which starts out random.
        raise CommandError(f"{path} is damaged: it ends in zeros, as an unfinished copy does; {advice}")


def _checksum(description: files.Json, tensors: dict[str, NDArray[np.float32]]) -> str:
    fields = {name: value for name, value in description.items() if name != _CHECKSUM}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].astype("<f4").tobytes())
    return digest.hexdigest()


def _sample(model: decoder.Model) -> NDArray[np.float32]:
    """The first row of each layer's query projection."""
    return np.stack([np.asarray(layer.qkv[0]) for layer in model.layers]).astype(np.float32)


def _another_model(path: str, trained_for: str, given: str, difference: str) -> CommandError:
    return CommandError(
        f"{path} was trained for the model {trained_for}, and {given} {difference}; "
        "pass that model as --model, or train an indexer for this one"
    )
