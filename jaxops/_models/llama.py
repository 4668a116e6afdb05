"""The layer of Llama, Mistral and Qwen. All that it knows of the KV cache is `write` and `attend`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import PagedKVCache
from jaxops._models.decoder import Config
from jaxops._models.experts import Experts, mix
from jaxops._models.parts import Rotation, gated_mlp, linear, rms_norm, rotate


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Array
    out: Array
    mlp_norm: Array
    gate_up: Array
    down: Array
    qkv_bias: Array | None = None
    out_bias: Array | None = None
    head_norms: tuple[Array, Array] | None = None
    """Qwen3 and Gemma normalise each head of the queries, and of the keys."""
    router: Array | None = None
    """If there is one, `gate_up` and `down` are stacks, with a matrix for each expert."""

    def apply(
        self, config: Config, index: Array, cache: PagedKVCache, x: Array, rotation: Rotation
    ) -> tuple[PagedKVCache, Array]:
        _, q, k, v = before_attention(config, self, x, rotation)
        cache = cache.write(index, k, v)
        return cache, after_attention(config, self, x, cache.attend(index, q))


def before_attention(
    config: Config, layer: Layer, x: Array, rotation: Rotation
) -> tuple[Array, Array, Array, Array]:
    """The normalised input, and the queries, keys and values made from it."""
    normal = rms_norm(x, layer.attention_norm, config.norm_eps)
    heads = linear(normal, layer.qkv, layer.qkv_bias).reshape(*x.shape[:-1], -1, config.head_dim)
    q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=-2)
    if layer.head_norms is not None:
        q = rms_norm(q, layer.head_norms[0], config.norm_eps)
        k = rms_norm(k, layer.head_norms[1], config.norm_eps)
    return normal, rotate(q, *rotation), rotate(k, *rotation), v


def after_attention(config: Config, layer: Layer, x: Array, attended: Array) -> Array:
    x += linear(attended.reshape(*x.shape[:-1], -1), layer.out, layer.out_bias)
    normal = rms_norm(x, layer.mlp_norm, config.norm_eps)
    if config.routing is not None and layer.router is not None:
        return x + mix(config.routing, Experts(layer.router, None, layer.gate_up, layer.down), normal)
    return x + gated_mlp(normal, layer.gate_up, layer.down, jax.nn.silu)
