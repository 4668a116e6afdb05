"""DeepSeek-V4's three kinds of attention layer, built from the public operators, against transformers.

The file holds one layer of each kind from transformers 5.27.1, with random weights, and PyTorch 2.13's
gradients: `csa` is compressed and sparse, `hca` heavily compressed, and `swa` has only the window. `csa/op.*`
are the operators' arguments and results. transformers has no indexer loss and returns no log-sum-exp, so
`lse`, `kl` and `warmup` are this project's formulas on its logits, by PyTorch in float64.
"""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, usual_on

pytestmark = [pytest.mark.has_portable_kernel, usual_on("reference", "xla")]

FILE = dict(np.load(pathlib.Path(__file__).parents[1] / "data" / "deepseek_v4_layer.npz"))
SIZES = json.loads(FILE["config"].item())
ROPE_BASE = {"swa": 10_000, "csa": 160_000, "hca": 160_000}
OUTPUT_GROUPS = 2
TOLERANCE = 2e-4


def under(prefix, arrays=FILE):
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


OP = under("csa/op.")
INDEXER = OP["index_q"], OP["index_k"], OP["weights"]
TOKENS, ENTRIES = np.split(OP["kv"], [SIZES["T"]], axis=1)


def select(*indexer):
    return jaxops.lightning_indexer(*indexer, top_k=SIZES["K"], compression=SIZES["csa"])


def over_window(q, tokens, sinks):
    return jaxops.range_attention(q, tokens, SIZES["D"], window=SIZES["W"], sinks=sinks, return_lse=True)


def over_selected(q, entries, indices):
    return jaxops.sparse_attention(q, entries, SIZES["D"], indices, return_lse=True)


def over_all(q, entries, compression):
    return jaxops.range_attention(q, entries, SIZES["D"], compression=compression, return_lse=True)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, cotangent, *operands):
    """The result, what the function returns beside it, and the operands' gradients."""
    result, backward, beside = jax.vjp(function, *operands, has_aux=True)
    return result, beside, backward(cotangent)


def test_the_window_merged_with_the_selected_entries(implementation):
    def attend(q, kv, sinks):
        tokens, entries = jnp.split(kv, [SIZES["T"]], axis=1)
        return jaxops.merge_attention(over_window(q, tokens, sinks), over_selected(q, entries, OP["indices"]))

    out, lse, gradients = with_gradients(attend, OP["dout"], OP["q"], OP["kv"], OP["sinks"])
    expected = [OP[name] for name in ("out", "lse", "dq", "dkv", "dsinks")]
    assert_near([out, lse, *gradients], expected, TOLERANCE)


def assert_matches_loss(name, loss, gradients):
    expected = [OP[name + suffix] for suffix in ("", "_dindex_q", "_dindex_k", "_dweights")]
    assert_near([loss, *gradients], expected, TOLERANCE)


def test_the_selection_and_its_loss(implementation):
    def loss(*indexer):
        selection = select(*indexer)
        return jaxops.indexer_kl_loss(*selection, OP["q"], ENTRIES, lse=OP["lse"]), selection

    kl, (scores, indices), gradients = with_gradients(loss, np.ones(OP["kl"].shape, np.float32), *INDEXER)
    np.testing.assert_array_equal(indices, OP["indices"])
    np.testing.assert_allclose(scores, OP["scores"], atol=TOLERANCE)
    assert_matches_loss("kl", kl, gradients)


def test_the_warmup_loss_under_the_dense_attention(implementation):
    def loss(*indexer):
        q, compression = OP["q"], SIZES["csa"]
        _, lse = jaxops.merge_attention(
            over_window(q, TOKENS, OP["sinks"]), over_all(q, ENTRIES, compression)
        )
        return jaxops.indexer_warmup_loss(*indexer, q, ENTRIES, lse=lse, compression=compression), None

    warmup, _, gradients = with_gradients(loss, np.ones(OP["warmup"].shape, np.float32), *INDEXER)
    assert_matches_loss("warmup", warmup, gradients)


def project(parameters, name, x):
    return x @ parameters[f"{name}.weight"].T


def rms_norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def rotate(x, base, stride=1):
    """RoPE on adjacent pairs of the last channels of `[B, T, H, D]`. Row `t` stands at `t * stride`."""
    size = SIZES["R"]
    angles = np.outer(stride * np.arange(x.shape[1]), base ** -(np.arange(0, size, 2) / size))
    cos, sin = (f(angles).astype(np.float32)[:, None] for f in (np.cos, np.sin))
    even, odd = x[..., -size::2], x[..., 1 - size :: 2]
    pairs = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return jnp.concatenate([x[..., :-size], jax.lax.collapse(pairs, 3)], -1)


def compress(parameters, x, kind):
    """One entry for each whole group of tokens: their mean under a softmax gate, for each channel."""
    size = SIZES[kind]
    groups = x[:, : x.shape[1] // size * size].reshape(len(x), -1, size, x.shape[2])
    values = project(parameters, "kv_proj", groups)
    gates = project(parameters, "gate_proj", groups) + parameters["position_bias"]
    if kind == "csa":
        values, gates = with_previous_group(values, 0), with_previous_group(gates, -jnp.inf)
    entries = (values * jax.nn.softmax(gates, axis=2)).sum(2, keepdims=True)
    return rotate(rms_norm(entries) * parameters["kv_norm.weight"], ROPE_BASE[kind], stride=size)


def with_previous_group(groups, fill):
    """A token's first half of channels goes to the next group's entry, and its second half to its own."""
    for_next, for_own = jnp.split(groups, 2, axis=-1)
    previous = jnp.pad(for_next[:, :-1], ((0, 0), (1, 0), (0, 0), (0, 0)), constant_values=fill)
    return jnp.concatenate([previous, for_own], axis=2)


def indexer_operands(parameters, x, q_latent):
    heads, size = SIZES["Hi"], SIZES["Di"]
    q = project(parameters, "q_b_proj", q_latent).reshape(*x.shape[:2], heads, size)
    weights = project(parameters, "scorer.weights_proj", x) * (heads * size) ** -0.5
    return rotate(q, ROPE_BASE["csa"]), compress(parameters, x, "csa")[:, :, 0], weights


@jax.numpy_rank_promotion("allow")
def layer(parameters, x, kind):
    base = ROPE_BASE[kind]
    q_latent = rms_norm(project(parameters, "q_a_proj", x)) * parameters["q_a_norm.weight"]
    q = project(parameters, "q_b_proj", q_latent).reshape(*x.shape[:2], SIZES["H"], SIZES["D"])
    q = rotate(rms_norm(q), base)
    tokens = rms_norm(project(parameters, "kv_proj", x)) * parameters["kv_norm.weight"]

    parts = [over_window(q, rotate(tokens[:, :, None], base), parameters["sinks"])]
    if kind != "swa":
        entries = compress(under("compressor.", parameters), x, kind)
    if kind == "hca":
        parts.append(over_all(q, entries, SIZES[kind]))
    if kind == "csa":
        _, indices = select(*indexer_operands(under("compressor.indexer.", parameters), x, q_latent))
        parts.append(over_selected(q, entries, indices))
    out, _ = jaxops.merge_attention(*parts)

    # The values are the keys, so they were rotated too. The output is turned back by its query's angle.
    groups = rotate(out, base, stride=-1).reshape(*x.shape[:2], OUTPUT_GROUPS, -1)
    weight = parameters["o_a_proj.weight"].reshape(OUTPUT_GROUPS, -1, groups.shape[-1])
    return project(parameters, "o_b_proj", jax.lax.collapse(jnp.einsum("btgi,goi->btgo", groups, weight), 2))


@in_ci
@usual_on("xla")
@pytest.mark.parametrize("kind", ["swa", "hca", "csa"])
def test_a_whole_layer_and_every_parameters_gradient(implementation, kind):
    case, expected = under(f"{kind}/"), under(f"{kind}/grad.")
    y, _, (gradients, dx) = with_gradients(
        lambda *operands: (layer(*operands, kind), None), case["dy"], under("param.", case), case["x"]
    )
    assert_near([y, dx], [case["y"], case["dx"]], TOLERANCE)
    assert_near([gradients.pop(name) for name in expected], list(expected.values()), TOLERANCE)
    # The indices carry no gradient, so PyTorch has none for the indexer.
    assert all(name.startswith("compressor.indexer.") and not x.any() for name, x in gradients.items())
