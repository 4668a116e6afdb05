"""The layer of DeepSeek-V3 (https://arxiv.org/abs/2412.19437) and of V3.2, which adds an indexer.

Every head's key and value are projections of one latent vector for each token. Those projections are absorbed
into the query and the output, so the cache holds only the latent and a short rotated key: all heads attend to
that one row, and its first channels are also the value.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import PagedKVCache
from jaxops._models import decoder
from jaxops._models.experts import Experts, mix
from jaxops._models.parts import Rotation, gated_mlp, layer_norm, linear, rms_norm, rotate

_INNER_EPS = 1e-6  # Of the norms inside the attention, whatever `norm_eps` is.
_INDEX_POOL = "index"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    heads: int
    head_dim: int
    top_k: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(decoder.Config):
    """`head_dim` is the size of a cached row: `latent_dim` channels, and then the rotated ones."""

    latent_dim: int
    attention_scale: float
    interleaved: bool
    """Whether the attention's RoPE pairs neighbouring channels."""
    selection: Selection | None

    @property
    def rope_dim(self) -> int:
        return self.head_dim - self.latent_dim

    def create_cache(self, *, dtype: Any, **options: Any) -> PagedKVCache:  # type: ignore[override]
        cache = super().create_cache(latent=True, v_head_dim=self.latent_dim, dtype=dtype, **options)
        if self.selection is None:
            return cache
        is_fp8 = jnp.dtype(dtype).itemsize == 1
        return cache.with_pool(
            _INDEX_POOL, heads=1, head_dim=self.selection.head_dim, dtype=dtype, scaled=is_fp8
        )


class Compression(NamedTuple):
    """A projection to few channels, of which the first `len(norm)` are normalised."""

    weight: Array
    bias: Array | None
    norm: Array

    def __call__(self, x: Array) -> tuple[Array, Array]:
        first, rest = jnp.split(linear(x, self.weight, self.bias), [len(self.norm)], axis=-1)
        return rms_norm(first, self.norm, _INNER_EPS), rest


class Indexer(NamedTuple):
    query: Array
    key: Array
    key_gain: Array
    key_bias: Array
    head_weights: Array
    """In float32."""


class Layer(NamedTuple):
    attention_norm: Array
    query_compression: Compression | None
    query: Array
    compression: Compression
    key_up: Array
    """`[heads, channels, latent_dim]`, from the latent to each head's key without its rotated part."""
    value_up: Array
    out: Array
    out_bias: Array | None
    indexer: Indexer | None
    mlp_norm: Array
    mlp: tuple[Array, Array] | None
    """`gate_up` and `down` of what every token passes through: the dense MLP, or the shared experts."""
    experts: Experts | None

    def apply(
        self, config: Config, index: Array, cache: PagedKVCache, x: Array, rotation: Rotation
    ) -> tuple[PagedKVCache, Array]:
        cache, attended = self._attend(config, index, cache, x, rotation)
        x += linear(attended.reshape(*x.shape[:-1], -1), self.out, self.out_bias)
        normal = rms_norm(x, self.mlp_norm, config.norm_eps)
        if self.mlp is not None:
            x += gated_mlp(normal, *self.mlp, jax.nn.silu)
        if config.routing is not None and self.experts is not None:
            x += mix(config.routing, self.experts, normal)
        return cache, x

    def _attend(
        self, config: Config, index: Array, cache: PagedKVCache, x: Array, rotation: Rotation
    ) -> tuple[PagedKVCache, Array]:
        def with_rotated(latent: Array, part: Array) -> Array:
            if config.interleaved:  # A product does not mind the order, if queries and keys share it.
                part = jnp.concatenate([part[..., 0::2], part[..., 1::2]], -1)
            return jnp.concatenate([latent, rotate(part, *rotation)], -1)

        normal = rms_norm(x, self.attention_norm, config.norm_eps)
        cache = cache.write(index, with_rotated(*self.compression(normal[..., None, :])))

        query_input = normal if self.query_compression is None else self.query_compression(normal)[0]
        q = linear(query_input, self.query).reshape(*x.shape[:-1], config.heads, -1)
        absorbed = jnp.einsum("...hd,hdl->...hl", q[..., : -config.rope_dim], self.key_up)
        q = with_rotated(absorbed, q[..., -config.rope_dim :])

        indices = None
        if config.selection is not None and self.indexer is not None:
            index_q, index_k, weights = _index_operands(config, self.indexer, normal, query_input, rotation)
            cache = cache.write_pool(_INDEX_POOL, index, index_k)
            top_k = min(config.selection.top_k, cache.max_len)
            _, indices = cache.select(_INDEX_POOL, index, index_q, weights, top_k=top_k, sorted=False)
        attended = cache.attend(index, q, indices=indices, scale=config.attention_scale)
        return cache, jnp.einsum("...hl,hdl->...hd", attended, self.value_up)


def _index_operands(
    config: Config, indexer: Indexer, normal: Array, query_input: Array, rotation: Rotation
) -> tuple[Array, Array, Array]:
    """Queries `[..., H, D]`, keys `[..., 1, D]` and weights `[..., H]`."""

    def rotate_first(x: Array) -> Array:  # Unlike the attention's, these pairs are never interleaved.
        return jnp.concatenate([rotate(x[..., : config.rope_dim], *rotation), x[..., config.rope_dim :]], -1)

    weights = linear(normal.astype(jnp.float32), indexer.head_weights)
    q = linear(query_input, indexer.query).reshape(*weights.shape, -1)
    k = layer_norm(linear(normal, indexer.key), indexer.key_gain, indexer.key_bias, _INNER_EPS)
    return rotate_first(q), rotate_first(k[..., None, :]), weights * len(indexer.query) ** -0.5
