"""What each family's `read` makes of a config.json."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxops._models.decoder import Config
from jaxops._models.hugging_face.fp8 import Blocks
from jaxops._models.hugging_face.tensors import Reader

ReadNorm = Callable[[Reader, str, int], Array]


class Recipe(NamedTuple):
    """The decoder's config, and how to read the weights that it calls for."""

    config: Config
    read_layer: Callable[[Reader, int], object]
    """From a reader of one layer's tensors, and that layer's number."""
    read_norm: ReadNorm = Reader.weight
    mark_of_spare_layers: str | None = None
    """A tensor that tells a layer after the last to be one that generation is meant to skip."""
    warning: str | None = None
    fp8_blocks: Blocks | None = None
