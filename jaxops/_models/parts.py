"""What every family's layer is made of. Matrices are `[out, in]`, as checkpoints store them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Rotation = tuple[Array, Array]
"""The cosines and sines of some positions, each `[..., 1, D / 2]`."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """The angle per position, for each pair of channels."""
    gain: float = 1.0
    """YaRN lengthens what it rotates by this factor."""

    @jax.jit
    def at(self, positions: Array) -> Rotation:
        frequencies = jnp.asarray(self.frequencies, jnp.float32)
        angles = jnp.einsum("...,f->...f", positions.astype(jnp.float32), frequencies, precision="highest")
        return self.gain * jnp.cos(angles)[..., None, :], self.gain * jnp.sin(angles)[..., None, :]


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """RoPE, pairing channel `i` with `i + D / 2`."""
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    is_few = jax.default_backend() == "cpu" and x.dtype == jnp.float32 and len(rows) <= 32
    if is_few and len(rows) == 1:
        # XLA's CPU back end runs this at about 0.8 of the speed of reading `weight`, and a matmul at a third.
        product = (weight * rows).sum(1)[None]
    elif is_few:
        # Its matmul repacks the right operand, which for a few rows costs more than the product.
        product = jax.lax.optimization_barrier(weight @ rows.T).T
    elif jax.__version_info__ < (0, 12):  # Its CPU back end lacks some products of mixed widths.
        product = rows @ weight.T
    else:
        product = jnp.einsum("ni,oi->no", rows, weight, preferred_element_type=jnp.float32).astype(x.dtype)
    if bias is not None:
        product += bias[None]
    return product.reshape(*x.shape[:-1], -1)


def gated_mlp(x: Array, gate_up: Array, down: Array, activation: Callable[[Array], Array]) -> Array:
    gate, up = jnp.split(linear(x, gate_up), 2, axis=-1)
    return linear(activation(gate) * up, down)


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    """The gain is applied in its own type, which for Gemma is wider than that of `x`."""
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(wide * wide, -1, keepdims=True)
    # If the squares overflow, the row would become zeros, which pass for a result. NaN does not.
    normal = wide * jnp.where(jnp.isinf(mean_square), jnp.nan, jax.lax.rsqrt(mean_square + eps))
    return (normal.astype(gain.dtype) * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


def layer_norm(x: Array, gain: Array, bias: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    normal = rms_norm(wide - wide.mean(-1, keepdims=True), gain, eps)
    return normal.astype(x.dtype) + jnp.broadcast_to(bias, x.shape)
