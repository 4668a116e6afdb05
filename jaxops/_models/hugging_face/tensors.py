"""Reads a checkpoint's tensors in known shapes, and puts them on the device in the model's type."""

import copy
import math
import re
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import fp8
from jaxops._models.hugging_face.weight_files import Stored

HostArray = NDArray[np.number]

# A model that also sees images keeps its decoder under one of these prefixes.
_TEXT_PART = re.compile(r"^(model\.)?language_model\.(model\.)?")
# RoPE's frequencies follow from the config, activations are not quantised, and no prompt has an image.
_NOT_NEEDED = re.compile(
    r"rotary_emb\w*\.inv_freq$|activation_scale$|^(model\.)?(vision_tower|multi_modal_projector)\."
)


class Reader:
    """Tensors go by the names that a model of text alone gives them."""

    def __init__(
        self, stored: Mapping[str, Stored], dtype: np.dtype[np.number], blocks: fp8.Blocks | None
    ) -> None:
        self._stored = {_plain_name(key): tensor for key, tensor in stored.items()}
        self._blocks = blocks
        self._dtype = dtype
        self._prefix = ""
        self.unread = {name for name in self._stored if not _NOT_NEEDED.search(name)}

    def under(self, name: str) -> Self:
        """A reader of the tensors whose names begin with `name`."""
        reader = copy.copy(self)
        reader._prefix = f"{self._prefix}{name}."
        return reader

    def in_float32(self) -> Self:
        reader = copy.copy(self)
        reader._dtype = np.dtype(np.float32)
        return reader

    def has(self, name: str) -> bool:
        return self._prefix + name in self._stored

    def skip(self) -> None:
        """Marks all of this reader's tensors as ones that the model is known to do without."""
        self.unread.difference_update([name for name in self._stored if name.startswith(self._prefix)])

    def misfit(self, name: str, *shape: int) -> str | None:
        """Why the tensor cannot be read in this shape, if it cannot."""
        if not self.has(name):
            return f"the weights have no {self._prefix}{name}, which config.json calls for"
        stored = self._stored[self._prefix + name]
        if stored.dtype == "F8_E4M3" and not self._has_scales(name):
            missing = f"{stored.key}{fp8.SCALES}" if self._blocks else "quantization_config in config.json"
            return f"{stored.key} is fp8, but the model has no {missing}"
        if stored.shape != shape or stored.dtype not in ("F32", "BF16", "F16", "F8_E4M3"):
            found = f"{stored.dtype}{list(stored.shape)}"
            return f"{stored.key} is {found}, but config.json calls for floats of shape {list(shape)}"
        return None

    def read(self, name: str, *shape: int, finite: bool = True) -> HostArray:
        """The tensor in the host's memory."""
        if misfit := self.misfit(name, *shape):
            raise CommandError(misfit)
        return self._read_into(_aligned_empty(shape, self._dtype), name, finite)

    def weight(self, module: str, *shape: int) -> jax.Array:
        return jax.device_put(self.read(f"{module}.weight", *shape))

    def bias(self, module: str, size: int) -> jax.Array:
        return jax.device_put(self.read(f"{module}.bias", size))

    def joined(self, rows: Mapping[str, int], *columns: int, stacks: int | None = None) -> jax.Array:
        """The named tensors, each of so many rows, end to end. `stacks` cuts that into a new first axis."""
        for name, count in rows.items():
            if misfit := self.misfit(name, count, *columns):
                raise CommandError(misfit)
        whole = _aligned_empty((sum(rows.values()), *columns), self._dtype)
        for name, part in zip(rows, np.split(whole, np.cumsum(list(rows.values()))[:-1]), strict=True):
            self._read_into(part, name, finite=True)
        return jax.device_put(whole if stacks is None else whole.reshape(stacks, -1, *columns))

    def _has_scales(self, name: str) -> bool:
        is_matrix = len(self._stored[self._prefix + name].shape) > 1
        return self._blocks is not None and is_matrix and self.has(name + fp8.SCALES)

    def _take(self, name: str) -> Stored:
        self.unread.discard(self._prefix + name)
        return self._stored[self._prefix + name]

    def _read_into(self, tensor: HostArray, name: str, finite: bool) -> HostArray:
        stored = self._take(name)
        with np.errstate(over="ignore", invalid="ignore"):
            if self._blocks is not None and self._has_scales(name):
                values = self._blocks.dequantise(stored, self._take(name + fp8.SCALES))
            else:
                values = stored.read()
            tensor[...] = values
            if finite and not np.isfinite(tensor).all():
                cause = "are not finite (NaN or infinity)"
                if np.isfinite(values).all():
                    cause = f"overflow {self._dtype}; pass a wider --dtype"
                raise CommandError(f"{stored.key} holds numbers that {cause}")
        return tensor


def _plain_name(key: str) -> str:
    return _TEXT_PART.sub("model.", key).replace("model.lm_head.", "lm_head.")


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[np.number]) -> HostArray:
    """An array that starts on a 64-byte boundary, which a CPU device takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
