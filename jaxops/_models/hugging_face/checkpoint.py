"""Reads a Hugging Face checkpoint into the decoder's `Model`, without PyTorch."""

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp  # Importing jax also teaches NumPy the bfloat16 that safetensors asks it for.
import numpy as np
from jax.typing import DTypeLike

from jaxops._models import display
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import weight_files
from jaxops._models.hugging_face.model_config import read_config
from jaxops._models.llama import Config, Layer, Model

__all__ = ["default_dtype", "explaining_overflow", "read_config", "read_model"]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MOST_THREADS = 4  # Each holds a layer in the host's memory while it reads.
_WIDER = "pass --dtype bfloat16 or --dtype float32"

HostArray = np.ndarray[Any, Any]


class _NotFinite(CommandError):
    """The weights are the right ones, but cannot be computed with."""


def default_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def read_model(folder: pathlib.Path, config: Config, dtype: DTypeLike) -> Model:
    """From model.safetensors. Shards are read only if that is absent or does not hold the model."""
    failures: list[CommandError] = []
    for source in weight_files.sources(folder):
        try:
            with weight_files.opened(source) as owners:
                reader = _Reader(owners, jnp.dtype(dtype))
                model = _assemble(reader, config)
        except _NotFinite:
            raise
        except CommandError as error:
            failures.append(error)
        else:
            if failures:
                display.warn(f"using the shards in {source.name}, since {failures[0]}")
            if unused := sorted(reader.unread):
                display.warn(f"config.json has no use for {len(unused)} stored tensors, such as {unused[0]}")
            return model
    raise failures[0]


@contextlib.contextmanager
def explaining_overflow(model: Model) -> Iterator[None]:
    """Adds its cause to a `FloatingPointError` from running a model that `read_model` gave."""
    try:
        yield
    except FloatingPointError as error:
        dtype = model.embedding.dtype
        if not jnp.isfinite(model.embedding).all():
            cause = f"{_EMBEDDING} holds numbers that are not finite in {dtype}"
        else:
            cause = f"the model's activations overflow {dtype}"
        raise CommandError(f"{error}: {cause}" + (f"; {_WIDER}" if dtype == jnp.float16 else "")) from None


class _Reader:
    """Reads tensors of known shapes, in the type that the model will run in."""

    def __init__(self, owners: weight_files.Owners, dtype: np.dtype[Any]) -> None:
        self._owners = owners
        self._dtype = dtype
        # Older checkpoints also store RoPE's frequencies, which follow from the config.
        self.unread = {key for key in owners if not key.endswith("rotary_emb.inv_freq")}

    def has(self, key: str) -> bool:
        return key in self._owners

    def misfit(self, key: str, *shape: int) -> str | None:
        """Why the tensor cannot be read in this shape, if it cannot."""
        if not self.has(key):
            return f"the weights have no {key}, which config.json calls for"
        stored = self._owners[key].get_slice(key)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() not in ("F32", "BF16", "F16"):
            found = f"{stored.get_dtype()}{stored.get_shape()}"
            return f"{key} is {found}, but config.json calls for floats of shape {list(shape)}"
        return None

    def read(self, key: str, *shape: int, finite: bool = True) -> HostArray:
        if misfit := self.misfit(key, *shape):
            raise CommandError(misfit)
        stored = self._owners[key].get_tensor(key)
        self.unread.discard(key)
        with np.errstate(over="ignore", invalid="ignore"):
            tensor = _aligned_empty(shape, self._dtype)
            tensor[...] = stored
            if finite and not np.isfinite(tensor).all():
                if np.isfinite(stored).all():
                    raise _NotFinite(f"{key} holds numbers that overflow {self._dtype}; pass a wider --dtype")
                raise _NotFinite(f"{key} holds numbers that are not finite (NaN or infinity)")
        return tensor


def _assemble(reader: _Reader, config: Config) -> Model:
    width, hidden = config.width, config.hidden
    q_width = config.heads * config.head_dim
    kv_width = config.kv_heads * config.head_dim

    def read(name: str, *shape: int) -> HostArray:
        return reader.read(f"{name}.weight", *shape)

    def place(*parts: HostArray) -> jax.Array:
        if len(parts) == 1:
            return jax.device_put(parts[0])
        joined = _aligned_empty((sum(map(len, parts)), width), parts[0].dtype)
        return jax.device_put(np.concatenate(parts, out=joined))

    def layer(name: str) -> Layer:
        projections = (("q", q_width), ("k", kv_width), ("v", kv_width))
        return Layer(
            attention_norm=place(read(f"{name}.input_layernorm", width)),
            qkv=place(*(read(f"{name}.self_attn.{x}_proj", rows, width) for x, rows in projections)),
            out=place(read(f"{name}.self_attn.o_proj", width, q_width)),
            mlp_norm=place(read(f"{name}.post_attention_layernorm", width)),
            gate_up=place(*(read(f"{name}.mlp.{x}_proj", hidden, width) for x in ("gate", "up"))),
            down=place(read(f"{name}.mlp.down_proj", width, hidden)),
        )

    # A config can claim any number of layers. Reading fails at the first that is not stored.
    names = [f"model.layers.{i}" for i in range(min(config.layers, len(reader.unread) + 1))]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        embeddings, layers = pool.submit(_read_embeddings, reader, config), pool.map(layer, names)
        try:
            (embedding, unembedding), stack = embeddings.result(), list(layers)
        finally:
            pool.shutdown(cancel_futures=True)
    return Model(
        config=config,
        embedding=embedding,
        layers=stack,
        final_norm=place(read("model.norm", width)),
        unembedding=unembedding,
    )


def _read_embeddings(reader: _Reader, config: Config) -> tuple[jax.Array, jax.Array]:
    """The embedding and the head. As in transformers, tying only stands in for one that is not stored."""
    shape = (config.vocabulary, config.width)
    embedding_key, head_key = _EMBEDDING, _HEAD
    if config.tied and reader.misfit(_HEAD, *shape):
        head_key = _EMBEDDING
    elif config.tied and not reader.has(_EMBEDDING):
        embedding_key = _HEAD

    # A row of the embedding matters only once its token comes, and reserved tokens' rows can hold anything.
    embedding = reader.read(embedding_key, *shape, finite=embedding_key == head_key)
    head = embedding if embedding_key == head_key else reader.read(head_key, *shape)
    placed = jax.device_put(embedding)
    shared = head is embedding or (config.tied and np.array_equal(head, embedding))
    return placed, placed if shared else jax.device_put(head)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """An array that starts on a 64-byte boundary, which a CPU device takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
