import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from tests.support import sparse_oracle as oracle
from tests.support.indexer_oracle import DEEPSEEK, assert_near
from tests.support.losses import dense, selected, warmup_operands
from tests.support.marks import in_the_rest, unusual
from tests.support.oracle import BF16, F32, f64, normal
from tests.support.sparse_checks import TOLERANCE, tile
from tests.support.sparse_oracle import operands

pytestmark = pytest.mark.has_portable_kernel


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "given_lse"),
    [
        ((9, 3), 64, F32, False),
        pytest.param((72, 1), 576, BF16, False, marks=unusual),
        pytest.param((72, 1), 128, BF16, True, marks=unusual),
        pytest.param((3, 3), 20, F32, True, marks=unusual),
    ],
)
def test_the_selected_loss_ignores_what_empty_slots_and_rows_hold(
    implementation, heads, dim, dtype, given_lse
):
    size = tile(implementation)
    q, k, _, indices = operands(1, 3, 2 * size, 4 * size + 3, heads, (dim, 1), dtype)
    indices[0, 0, :size] = indices[0, 1, size + 1 :] = indices[0, 2] = indices[indices == 0] = -1
    options = {"sinks": normal(6, heads[0]), "lse": 5 + normal(7, q.shape[:3]) if given_lse else None}
    scores = np.where((indices < 0) | (indices >= 2 * size), np.nan, normal(5, indices.shape)).astype(F32)
    q[0, 2] = k[0, 0] = np.nan
    expected = oracle.indexer_kl_loss(scores, indices, q, k, **options)
    assert_near(selected(scores, indices, q, k, **options), expected, 1e-4)


@unusual
def test_a_sink_takes_its_share_of_its_own_head_only(implementation):
    q, k = np.array([0, np.log(4)], F32).reshape(1, 1, 2, 1), np.array([1, 0], F32).reshape(1, 2, 1, 1)
    loss, dscores = selected(np.zeros((1, 1, 2), F32), [[[0, 1]]], q, k, sinks=np.array([-np.inf, np.log(5)]))
    np.testing.assert_allclose(0.5 - dscores[0, 0], [9 / 15, 6 / 15], rtol=1e-4)
    np.testing.assert_allclose(loss[0, 0], 0.6 * np.log(1.2) + 0.4 * np.log(0.8), rtol=1e-3)


@unusual
def test_the_selected_loss_through_the_indexer_matches_deepseek_v32(implementation):
    def loss(*indexer):
        attention = DEEPSEEK["attn_q"], DEEPSEEK["attn_k"]
        selection = jaxops.lightning_indexer(*indexer, top_k=24)
        return jaxops.indexer_kl_loss(*selection, *attention, scale=DEEPSEEK["attn_scale"])

    found, backward = jax.vjp(loss, DEEPSEEK["q"], DEEPSEEK["k"], DEEPSEEK["weights"])
    expected = [DEEPSEEK[name] for name in ("kl", "kl_dq", "kl_dk", "kl_dweights")]
    assert_near([found, *backward(jnp.ones_like(found))], expected, 2e-4)


@pytest.mark.usefixtures("quick_compiles")
def test_the_attention_gets_no_gradient_from_either_loss():
    *indexer, q, k, _ = warmup_operands(1, 3, 3)

    def total(q, k, sinks):
        selection = jaxops.lightning_indexer(*indexer, top_k=2)
        losses = jaxops.indexer_kl_loss(*selection, q, k, sinks=sinks)
        return (losses + jaxops.indexer_warmup_loss(*indexer, q, k, sinks=sinks)).sum()

    loss, gradients = jax.value_and_grad(total, (0, 1, 2))(q, k, 1.0)
    assert loss > 0 and not any(x.any() for x in gradients)


@pytest.mark.tier("test", gpu="ci", tpu="ci")
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        (((2, 32), (2, 2), 32), F32),
        pytest.param(((3, 128), (2, 1), 576), BF16, marks=unusual),
        pytest.param(((1, 20), (6, 3), 7), F32, marks=unusual),
    ],
)
def test_the_warm_up_ignores_what_padding_holds(implementation, sizes, dtype):
    args = warmup_operands(1, 70, 200, *sizes, dtype)
    options = {"q_lengths": [67], "k_lengths": [197], "key_range": (np.arange(66, 136)[None], 200)}
    options["sinks"] = normal(6, sizes[1][0])
    for x in args:
        x[0, np.r_[:66, 197:200] if x.shape[1] == 200 else np.r_[67:70]] = np.nan
    got, expected = dense(*args, **options), oracle.indexer_warmup_loss(*args, **options)
    assert [x.dtype for x in got] == [F32, dtype, dtype, dtype]
    assert_near(got[:1], expected[:1], 1e-4)
    assert_near(got[1:], expected[1:], TOLERANCE[dtype])


@unusual
def test_the_warm_up_over_several_chunks_and_blocks_with_a_given_lse(implementation):
    keys = 70 if implementation in ("gpu", "tpu") else 1301
    args = warmup_operands(2, 131, keys, heads=(8, 2))
    options = {"lse": 5 + normal(6, (2, 131, 8)), "scale": 0.3, "q_lengths": 131, "k_lengths": [keys, 9]}
    assert_near(dense(*args, **options), oracle.indexer_warmup_loss(*args, **options), 1e-4)


@in_the_rest
def test_the_warm_up_is_the_selected_loss_with_every_key(for_examples):
    def check(data):
        batch, queries, keys = data.draw(st.sampled_from([(2, 5, 9), (1, 4, 3)]))
        *indexer, q, k, dloss = args = warmup_operands(batch, queries, keys)
        masks = {"causal": data.draw(st.booleans()), "k_lengths": data.draw(st.integers(0, keys))}
        masks["q_lengths"] = queries

        def loss(*indexer):
            return jaxops.indexer_kl_loss(*jaxops.lightning_indexer(*indexer, top_k=keys, **masks), q, k)

        expected, backward = jax.vjp(loss, *indexer)
        for found, wanted in zip(dense(*args, **masks), (expected, *backward(dloss)), strict=True):
            np.testing.assert_allclose(found, f64(wanted), atol=2e-4)

    for_examples(check)


@pytest.mark.parametrize("sizes", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
@pytest.mark.usefixtures("quick_compiles")
def test_an_empty_axis_gives_zeros(sizes):
    args, indices = warmup_operands(*sizes), np.zeros((*sizes[:2], 4), int)
    results = [*dense(*args), *selected(indices.astype(F32), indices, *args[3:5])]
    assert [x.shape for x in results] == [sizes[:2], *(x.shape for x in args[:3]), sizes[:2], indices.shape]
    assert not any(x.any() for x in results)


@pytest.mark.usefixtures("quick_compiles")
def test_the_warm_up_stores_far_less_than_all_pairs():
    args = [jax.ShapeDtypeStruct((1, 16384, *x.shape[2:]), F32) for x in warmup_operands(1, 1, 1)]
    compiled = jax.jit(lambda *args: dense(*args, implementation="xla")).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2 * 4 / 8


NAMES = ("index_q", "index_k", "weights", "q", "k")
ARGUMENTS = dict(zip(NAMES, warmup_operands(2, 3, 5), strict=False))


@pytest.mark.parametrize("name", [*NAMES, "lse"])
def test_the_warm_up_names_an_array_that_lacks_its_batch_axis(name):
    arguments = ARGUMENTS | {"lse": np.zeros((2, 3, 4), F32)}
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        jaxops.indexer_warmup_loss(**arguments | {name: arguments[name][0]})


def test_swapped_scores_and_indices_are_named():
    scores, indices, attention = (
        np.zeros((2, 3, 4), F32),
        np.zeros((2, 3, 4), int),
        (ARGUMENTS["q"], ARGUMENTS["k"]),
    )
    with pytest.raises(TypeError, match="indices is float32; expected integers"):
        jaxops.indexer_kl_loss(indices, scores, *attention)
    with pytest.raises(ValueError, match=r"scores has shape \(2, 3, 2\); expected \(2, 3, 4\), like indices"):
        jaxops.indexer_kl_loss(scores[..., :2], indices, *attention)
