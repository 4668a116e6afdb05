"""The decoder that all families share: an embedding, a stack of the family's layers, and the logits."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import PagedKVCache
from jaxops._models.experts import Routing
from jaxops._models.parts import Rope, Rotation, linear, rms_norm


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """All that Llama and Qwen need. The other families add to it."""

    family: str
    """The `model_type` of config.json."""
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int
    norm_eps: float
    tied: bool
    rope: Rope
    window: int | None = None
    """How many keys a query sees, in every layer but the `full_layers`."""
    full_layers: frozenset[int] = frozenset()
    window_rope: Rope | None = None
    """The RoPE of the layers with a window, if they have their own."""
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    routing: Routing | None = None
    """How the layers that have experts choose among them."""

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.window

    def create_cache(self, **options: Any) -> PagedKVCache:
        """`options` are those of `PagedKVCache.create` that the model leaves open."""
        if self.window is not None:
            window = min(self.window, options["max_len"])
            options["windows"] = [None if i in self.full_layers else window for i in range(self.layers)]
        return PagedKVCache.create(
            layers=self.layers, kv_heads=self.kv_heads, head_dim=self.head_dim, **options
        )


class Model(NamedTuple):
    config: Config
    embedding: Array
    layers: list[Any]
    """Each is a family's `Layer`: its weights, and an `apply` with the arguments of `decoder_layer`."""
    final_norm: Array
    unembedding: Array


def forward(model: Model, cache: PagedKVCache, tokens: Array, positions: Array) -> tuple[PagedKVCache, Array]:
    """The last hidden states of this step's tokens, for which `cache.extend` has made room.

    `tokens` and `positions` are `[B, T]`, or `[tokens]` with the sequences packed end to end. `cache`
    is donated: use the one that is returned.
    """
    config = model.config
    x, full_rotation = embed(model, tokens, positions)
    window_rotation = config.window_rope.at(positions) if config.window_rope else full_rotation
    for index, layer in enumerate(model.layers):
        rotation = window_rotation if config.window_of(index) else full_rotation
        cache, x = decoder_layer(config, layer, index, cache, x, rotation)
    return cache, x


def embed(model: Model, tokens: Array, positions: Array) -> tuple[Array, Rotation]:
    """The tokens' vectors, and what `rotate` needs for their positions."""
    return _embed(model.config, model.embedding, tokens, positions)


@jax.jit
def _embed(config: Config, table: Array, tokens: Array, positions: Array) -> tuple[Array, Rotation]:
    return table[tokens] * config.embedding_scale, config.rope.at(positions)


@functools.partial(jax.jit, donate_argnames="cache")
def decoder_layer(
    config: Config, layer: Any, index: Array, cache: PagedKVCache, x: Array, rotation: Rotation
) -> tuple[PagedKVCache, Array]:
    """`index` is traced, so all layers of one kind share a program."""
    return layer.apply(config, index, cache, x, rotation)


def logits(model: Model, x: Array) -> Array:
    scores = linear(rms_norm(x, model.final_norm, model.config.norm_eps), model.unembedding)
    if (cap := model.config.logit_cap) is None:
        return scores
    return jnp.where(jnp.isinf(scores), scores, cap * jnp.tanh(scores / cap))  # An overflow must show.
