"""The parts of DeepSeek-V4's attention layers that are plain JAX, and transformers' results for them.

The file holds one layer of each kind from transformers 5.27.1, with random weights, and PyTorch 2.13's
gradients: `csa` is compressed and sparse, `hca` heavily compressed, and `swa` has only the window.
"""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

FILE = dict(np.load(pathlib.Path(__file__).parents[1] / "data" / "deepseek_v4_layer.npz"))
SIZES = json.loads(FILE["config"].item())
ROPE_BASE = {"swa": 10_000, "csa": 160_000, "hca": 160_000}
OUTPUT_GROUPS = 2
TOLERANCE = 2e-4


def under(prefix, arrays=FILE):
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def project(parameters, name, x):
    return x @ parameters[f"{name}.weight"].T


def rms_norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def rotate(x, kind, positions):
    """RoPE on adjacent pairs of the last channels of `[..., H, D]`, whose rows stand at `[...]` positions."""
    size = SIZES["R"]
    frequencies = np.float32(ROPE_BASE[kind] ** -(np.arange(0, size, 2) / size))
    angles = positions.astype(np.float32)[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    even, odd = x[..., -size::2], x[..., 1 - size :: 2]
    pairs = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return jnp.concatenate([x[..., :-size], jax.lax.collapse(pairs, x.ndim - 1)], -1)


def before_attention(parameters, x, kind, positions):
    """The queries, the window's keys, and the indexer's queries and weights if the layer has them."""
    q_latent = rms_norm(project(parameters, "q_a_proj", x)) * parameters["q_a_norm.weight"]
    q = project(parameters, "q_b_proj", q_latent).reshape(*x.shape[:-1], SIZES["H"], SIZES["D"])
    tokens = rms_norm(project(parameters, "kv_proj", x)) * parameters["kv_norm.weight"]
    found = rotate(rms_norm(q), kind, positions), rotate(tokens[..., None, :], kind, positions)
    if kind != "csa":
        return *found, None, None
    indexer, heads, size = under("compressor.indexer.", parameters), SIZES["Hi"], SIZES["Di"]
    index_q = project(indexer, "q_b_proj", q_latent).reshape(*x.shape[:-1], heads, size)
    weights = project(indexer, "scorer.weights_proj", x) * (heads * size) ** -0.5
    return *found, rotate(index_q, kind, positions), weights


def compressor_input(parameters, x):
    """`[..., 2, channels]`: each token's values and its gates."""
    return jnp.stack([project(parameters, name, x) for name in ("kv_proj", "gate_proj")], -2)


def compress(parameters, kind, own, previous, entries):
    """The `[..., 1, D]` entries of these numbers: their groups' means under a softmax gate, for each channel.

    The groups are `[..., size, 2, channels]`. In `csa`, a token's first half of channels goes to the next
    group's entry, and its second half to its own.
    """
    values, gates = own[..., 0, :], own[..., 1, :] + parameters["position_bias"]
    if kind == "csa":
        half = own.shape[-1] // 2
        earlier = jnp.where(
            entries[..., None, None] > 0, previous[..., 1, :] + parameters["position_bias"], -jnp.inf
        )
        values = jnp.concatenate([previous[..., 0, :half], values[..., half:]], -2)
        gates = jnp.concatenate([earlier[..., :half], gates[..., half:]], -2)
    means = (values * jax.nn.softmax(gates, axis=-2)).sum(-2, keepdims=True)
    return rotate(rms_norm(means) * parameters["kv_norm.weight"], kind, entries * SIZES[kind])


def after_attention(parameters, out, kind, positions):
    """The values are the keys, so they were rotated too. The output is turned back by its query's angle."""
    groups = rotate(out, kind, -positions).reshape(*out.shape[:-2], OUTPUT_GROUPS, -1)
    weight = parameters["o_a_proj.weight"].reshape(OUTPUT_GROUPS, -1, groups.shape[-1])
    mixed = jnp.einsum("...gi,goi->...go", groups, weight)
    return project(parameters, "o_b_proj", jax.lax.collapse(mixed, mixed.ndim - 2))
