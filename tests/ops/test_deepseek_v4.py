"""DeepSeek-V4's three kinds of attention layer, built from the public operators, against transformers.

`tests/support/deepseek_v4.py` describes the data. `csa/op.*` are the operators' arguments and results.
transformers has no indexer loss and returns no log-sum-exp, so
`lse`, `kl` and `warmup` are this project's formulas on its logits, by PyTorch in float64.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import deepseek_v4 as v4
from tests.support.deepseek_v4 import SIZES, TOLERANCE, under
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, usual_on

pytestmark = [pytest.mark.has_portable_kernel, usual_on("reference", "xla")]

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


@in_ci
def test_the_warmup_loss_under_the_dense_attention(implementation):
    def loss(*indexer):
        q, compression = OP["q"], SIZES["csa"]
        _, lse = jaxops.merge_attention(
            over_window(q, TOKENS, OP["sinks"]), over_all(q, ENTRIES, compression)
        )
        return jaxops.indexer_warmup_loss(*indexer, q, ENTRIES, lse=lse, compression=compression), None

    warmup, _, gradients = with_gradients(loss, np.ones(OP["warmup"].shape, np.float32), *INDEXER)
    assert_matches_loss("warmup", warmup, gradients)


def compress(parameters, x, kind):
    size = SIZES[kind]
    rows = v4.compressor_input(parameters, x[:, : x.shape[1] // size * size])
    groups = rows.reshape(len(x), -1, size, *rows.shape[2:])
    return v4.compress(parameters, kind, groups, jnp.roll(groups, 1, 1), np.arange(groups.shape[1]))


@jax.numpy_rank_promotion("allow")
def layer(parameters, x, kind):
    positions = np.arange(x.shape[1])
    q, tokens, index_q, weights = v4.before_attention(parameters, x, kind, positions)
    parts = [over_window(q, tokens, parameters["sinks"])]
    if kind != "swa":
        entries = compress(under("compressor.", parameters), x, kind)
    if kind == "hca":
        parts.append(over_all(q, entries, SIZES[kind]))
    if kind == "csa":
        index_k = compress(under("compressor.indexer.", parameters), x, kind)[:, :, 0]
        parts.append(over_selected(q, entries, select(index_q, index_k, weights)[1]))
    return v4.after_attention(parameters, jaxops.merge_attention(*parts)[0], kind, positions)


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
