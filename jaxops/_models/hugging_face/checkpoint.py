"""Reads a Hugging Face checkpoint into the decoder's `Model`, without PyTorch."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._models import display
from jaxops._models.decoder import Config, Model
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files, weight_files
from jaxops._models.hugging_face.families.recipe import Recipe
from jaxops._models.hugging_face.model_config import read_recipe
from jaxops._models.hugging_face.tensors import Reader

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MOST_THREADS = 4  # Each holds a layer in the host's memory while it reads.
_WIDER = "pass --dtype bfloat16 or --dtype float32"


def default_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def read_config(folder: files.Folder) -> Config:
    return read_recipe(folder).config


def read_model(folder: files.Folder, dtype: DTypeLike) -> Model:
    recipe = read_recipe(folder)
    if recipe.warning:
        display.warn(recipe.warning)
    reader = Reader(weight_files.locate(folder), jnp.dtype(dtype), recipe.fp8_blocks)
    model = _assemble(reader, recipe)
    if unused := sorted(reader.unread):
        raise CommandError(
            f"config.json has no use for {len(unused)} stored tensors, such as {unused[0]}, so it describes "
            "another model; correct it, or remove them from the weights"
        )
    return model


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


def _assemble(reader: Reader, recipe: Recipe) -> Model:
    config = recipe.config

    def read_layer(index: int) -> object:
        return recipe.read_layer(reader.under(f"model.layers.{index}"), index)

    # A config can claim any number of layers. Reading fails at the first that is not stored.
    most = len(reader.unread) + 1
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        embeddings = pool.submit(_read_embeddings, reader, config)
        layers = pool.map(read_layer, range(min(config.layers, most)))
        try:
            (embedding, unembedding), stack = embeddings.result(), list(layers)
        finally:
            pool.shutdown(cancel_futures=True)
    for index in itertools.count(config.layers):
        spare = reader.under(f"model.layers.{index}")
        if recipe.mark_of_spare_layers is None or not spare.has(recipe.mark_of_spare_layers):
            break
        spare.skip()
    return Model(
        config=config,
        embedding=embedding,
        layers=stack,
        final_norm=recipe.read_norm(reader, "model.norm", config.width),
        unembedding=unembedding,
    )


def _read_embeddings(reader: Reader, config: Config) -> tuple[jax.Array, jax.Array]:
    """The embedding and the head. As in transformers, tying only stands in for one that is not stored."""
    shape = (config.vocabulary, config.width)
    embedding_key, head_key = _EMBEDDING, _HEAD
    if config.tied and not reader.has(_HEAD):
        head_key = _EMBEDDING
    elif config.tied and not reader.has(_EMBEDDING):
        embedding_key = _HEAD

    # A row of the embedding matters only once its token comes, and reserved tokens' rows can hold anything.
    embedding = reader.read(embedding_key, *shape, finite=embedding_key == head_key)
    head = embedding if embedding_key == head_key else reader.read(head_key, *shape)
    placed = jax.device_put(embedding)
    shared = head is embedding or (config.tied and np.array_equal(head, embedding))
    return placed, placed if shared else jax.device_put(head)
