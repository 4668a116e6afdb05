"""Flax's own attention modules give the same results and gradients with ours as their `attention_fn`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_the_rest
from tests.support.oracle import BF16, f64, normal

pytestmark = pytest.mark.usefixtures("quick_compiles", "flaxs_promotion")

X = normal(0, (2, 12, 16))
IDS = np.int32([[1] * 5 + [2] * 7, [1] * 2 + [2] * 7 + [0] * 3])  # 0 is padding.


@pytest.fixture
def flaxs_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def packed_documents():
    same, real = linen.make_attention_mask(IDS, IDS, jnp.equal), linen.make_attention_mask(IDS > 0, IDS > 0)
    return linen.combine_masks(same, real, linen.make_causal_mask(IDS))


def assert_same(got, want, tolerance=1e-4):
    """The parameters' gradients are compared as one, since that of the keys' bias is only rounding."""
    assert got[0].dtype == want[0].dtype
    got, want = (
        [f64(x[0]), np.concatenate([f64(y).ravel() for y in jax.tree.leaves(x[1])])] for x in (got, want)
    )
    assert_near(got, want, tolerance)


def with_gradient(apply, parameters):
    out, pull_back = jax.vjp(apply, parameters)
    return out, pull_back(normal(1, out.shape, out.dtype))


def rarely(*values):
    return pytest.param(*values, marks=in_the_rest)


DROPOUT = dict(dropout_rate=0.3, deterministic=False)


@pytest.mark.parametrize(
    ("settings", "x", "is_masked"),
    [
        (DROPOUT, X, True),
        rarely({}, X, True),
        rarely({}, X, False),
        rarely(DROPOUT | dict(broadcast_dropout=False), X, False),
        rarely(DROPOUT | dict(deterministic=True), X, True),
        rarely(dict(dtype=BF16, force_fp32_for_softmax=True, precision=jax.lax.Precision.HIGHEST), X, True),
        rarely(DROPOUT, X[0], False),
        rarely(DROPOUT | dict(broadcast_dropout=False), np.stack([X, -X, 2 * X]), True),
    ],
)
def test_in_linen(settings, x, is_masked):
    theirs = linen.MultiHeadDotProductAttention(4, **settings)
    ours = theirs.clone(attention_fn=jaxops.dot_product_attention)
    call = dict(mask=packed_documents() if is_masked else None, dropout_rng=jax.random.key(1))
    parameters = jax.jit(functools.partial(theirs.init, **call))(jax.random.key(0), x)
    got, want = (
        jax.jit(functools.partial(with_gradient, lambda p, module=module: module.apply(p, x, **call)))(
            parameters
        )
        for module in (ours, theirs)
    )
    assert_same(got, want, 3e-2 if "dtype" in settings else 1e-4)


def nnx_attention(**settings):
    return nnx.MultiHeadAttention(4, 16, num_kv_heads=2, rngs=nnx.Rngs(0), **{"decode": False} | settings)


@pytest.mark.parametrize(
    ("settings", "is_masked", "is_causal"),
    [
        ({}, True, False),
        rarely({}, False, False),
        rarely({}, False, True),
        rarely(DROPOUT, True, True),
        rarely(DROPOUT | dict(broadcast_dropout=False), False, True),
    ],
)
def test_in_nnx(settings, is_masked, is_causal):
    def run(**own):
        graph, parameters, others = nnx.split(nnx_attention(**settings, **own), nnx.Param, ...)
        call = dict(mask=packed_documents() if is_masked else None, is_causal=is_causal)

        def apply(parameters):
            return nnx.merge(graph, parameters, others, copy=True)(X, **call)

        return jax.jit(functools.partial(with_gradient, apply))(parameters)

    assert_same(run(attention_fn=jaxops.dot_product_attention), run())


@in_the_rest
def test_decoding_from_flaxs_cache_gives_the_causal_result():
    module = nnx_attention(attention_fn=jaxops.dot_product_attention, decode=True)
    module.init_cache(X.shape)
    steps = [module(X[:, t, None]) for t in range(3)]
    assert_near([np.concatenate(steps, 1)], [f64(nnx_attention()(X[:, :3], is_causal=True))], 1e-4)


def test_every_keyword_of_linens_attention_is_named():
    """Linen drops the others in silence. NNX passes them all, so there Python would object."""
    ours, theirs = (inspect.signature(x.dot_product_attention).parameters for x in (jaxops, linen))
    assert {name: x.default for name, x in theirs.items()} == {name: ours[name].default for name in theirs}


def trace_linen(attention_fn, settings=None, **call):
    module = linen.MultiHeadDotProductAttention(4, attention_fn=attention_fn, **settings or {})
    jax.eval_shape(lambda: module.init(jax.random.key(0), X, **call))


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(jaxops.UnsupportedError, match="sow_weights"):
        trace_linen(jaxops.dot_product_attention, sow_weights=True)
    with pytest.raises(jaxops.UnsupportedError, match="qk_attn_weights_einsum"):
        trace_linen(jaxops.dot_product_attention, dict(qk_attn_weights_einsum_cls=lambda: jnp.einsum))


@pytest.mark.parametrize("fn", [jaxops.range_attention, functools.partial(jaxops.range_attention, window=4)])
def test_range_attention_is_no_attention_fn(fn):
    with pytest.raises(TypeError, match=r"use jaxops\.dot_product_attention"):
        trace_linen(fn)
    with pytest.raises(TypeError, match="dropout_rng"):
        jax.eval_shape(lambda: nnx_attention(attention_fn=fn)(X))
