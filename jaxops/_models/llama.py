"""A Llama-family decoder in plain JAX. All that it knows of the KV cache is `write` and `attend`."""

import dataclasses
import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

import jaxops

Cache = TypeVar("Cache", jaxops.PagedKVCache, jaxops.KVCache)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int
    norm_eps: float
    frequencies: tuple[float, ...]
    """RoPE's angle per position, for each pair of channels."""
    window: int | None
    tied: bool


class Layer(NamedTuple):
    """Matrices are `[out, in]`, as checkpoints store them."""

    attention_norm: Array
    qkv: Array
    out: Array
    mlp_norm: Array
    gate_up: Array
    down: Array


class Model(NamedTuple):
    config: Config
    embedding: Array
    layers: list[Layer]
    final_norm: Array
    unembedding: Array


def forward(model: Model, cache: Cache, tokens: Array, positions: Array) -> tuple[Cache, Array]:
    """The last hidden states of this step's tokens, for which `cache.extend` has made room.

    `tokens` and `positions` are `[B, T]`, or `[tokens]` with the sequences packed end to end. `cache`
    is donated: use the one that is returned.
    """
    x, rotation = embed(model, tokens, positions)
    for index, layer in enumerate(model.layers):
        cache, x = decoder_layer(model.config, layer, index, cache, x, rotation)
    return cache, x


def embed(model: Model, tokens: Array, positions: Array) -> tuple[Array, tuple[Array, Array]]:
    """The tokens' vectors, and the cosines and sines that `rotate` needs for their positions."""
    return _embed(model.config, model.embedding, tokens, positions)


@jax.jit
def _embed(
    config: Config, table: Array, tokens: Array, positions: Array
) -> tuple[Array, tuple[Array, Array]]:
    frequencies = jnp.asarray(config.frequencies, jnp.float32)
    angles = jnp.einsum("...,f->...f", positions.astype(jnp.float32), frequencies, precision="highest")
    return table[tokens], (jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :])


@functools.partial(jax.jit, donate_argnames="cache")
def decoder_layer(
    config: Config, layer: Layer, index: Array, cache: Cache, x: Array, rotation: tuple[Array, Array]
) -> tuple[Cache, Array]:
    _, q, k, v = before_attention(config, layer, x, rotation)
    cache = cache.write(index, k, v)
    return cache, after_attention(config, layer, x, cache.attend(index, q, window=config.window))


def before_attention(
    config: Config, layer: Layer, x: Array, rotation: tuple[Array, Array]
) -> tuple[Array, Array, Array, Array]:
    """The normalised input, and the queries, keys and values made from it."""
    normal = rms_norm(x, layer.attention_norm, config.norm_eps)
    heads = linear(normal, layer.qkv).reshape(*x.shape[:-1], -1, config.head_dim)
    q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=-2)
    return normal, rotate(q, *rotation), rotate(k, *rotation), v


def after_attention(config: Config, layer: Layer, x: Array, attended: Array) -> Array:
    x += linear(attended.reshape(*x.shape[:-1], -1), layer.out)
    gate, up = jnp.split(linear(rms_norm(x, layer.mlp_norm, config.norm_eps), layer.gate_up), 2, axis=-1)
    return x + linear(jax.nn.silu(gate) * up, layer.down)


def logits(model: Model, x: Array) -> Array:
    return linear(rms_norm(x, model.final_norm, model.config.norm_eps), model.unembedding)


def linear(x: Array, weight: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    if jax.default_backend() == "cpu" and x.dtype == jnp.float32 and len(rows) <= 32:
        # XLA's CPU matmul repacks its right operand, which for a few rows costs more than the product. For
        # a single row it takes a loop that is three times slower than two rows are.
        padded = jnp.pad(rows, ((0, int(len(rows) == 1)), (0, 0)))
        product = jax.lax.optimization_barrier(weight @ padded.T).T[: len(rows)]
    elif jax.__version_info__ < (0, 12):  # Its CPU back end lacks some products of mixed widths.
        product = rows @ weight.T
    else:
        product = jnp.einsum("ni,oi->no", rows, weight, preferred_element_type=jnp.float32).astype(x.dtype)
    return product.reshape(*x.shape[:-1], -1)


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(wide * wide, -1, keepdims=True)
    # If the squares overflow, the row would become zeros, which pass for a result. NaN does not.
    normal = wide * jnp.where(jnp.isinf(mean_square), jnp.nan, jax.lax.rsqrt(mean_square + eps))
    return normal.astype(x.dtype) * jnp.broadcast_to(weight, x.shape)


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """RoPE, pairing channel `i` with `i + D / 2`."""
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
