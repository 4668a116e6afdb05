"""`dot_product_attention` against `jax.nn`'s and against float64, forward and backward."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._ops.drop_in import paths
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, in_the_rest
from tests.support.meshes import make_mesh, place, sent
from tests.support.oracle import BF16, F16, F32, f64, normal
from tests.support.sparse_checks import TOLERANCE

pytestmark = pytest.mark.usefixtures("quick_compiles")

P = jax.P
T = 12
LENGTHS = dict(query_seq_lengths=np.int32([12, 7]), key_value_seq_lengths=np.int32([4, 9]))
IDS = np.int32([[0] * 5 + [1] * 7, [4] * 2 + [0] * 9 + [7]])
SAME_DOCUMENT = (IDS[:, :, None] == IDS[:, None])[:, None]
WITH_GAPS = (normal(7, (2, 1, T, T)) > 0) & (np.arange(T) != 3)[:, None]  # Query 3 sees nothing.


def operands(queries=T, keys=T, batch=(2,), dtype=F32):
    shapes = [(queries, 4), (keys, 2), (keys, 2)]
    return [normal(seed, (*batch, *shape, 8), dtype) for seed, shape in enumerate(shapes)]


def both_passes(attend, *arrays):
    """The results, and the gradient of each array for fixed cotangents."""
    results, pull_back = jax.vjp(attend, *arrays)
    return jax.tree.leaves((results, pull_back(jax.tree.map(lambda x: normal(5, x.shape, x.dtype), results))))


def run(attention, arrays, **options):
    return jax.jit(functools.partial(both_passes, functools.partial(attention, **options)))(*arrays)


def jax_nn(*arrays, **options):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return jax.nn.dot_product_attention(*arrays, **options)


def assert_same(got, want, dtype=F32):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    for x, y in zip(map(f64, got), map(f64, want), strict=True):
        is_hidden = y < -1e37  # The log-sum-exp of a query that sees nothing.
        np.testing.assert_allclose(x[is_hidden], y[is_hidden], rtol=1e-2)
        assert_near([np.where(is_hidden, 0, x)], [np.where(is_hidden, 0, y)], TOLERANCE[dtype])


def case(name, marks=in_the_rest, sizes=None, bias=None, **options):
    return pytest.param(sizes or {}, bias, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("sizes", "bias", "options"),
    [
        case(
            "every range", (), is_causal=True, local_window_size=2, scale=0.6, return_residual=True, **LENGTHS
        ),
        case("every array", in_ci, bias=(1, 4, T, T), mask=WITH_GAPS, return_residual=True, **LENGTHS),
        case("defaults"),
        case("causal", is_causal=True),
        case("causal with more keys", sizes=dict(keys=19), is_causal=True),
        case("causal with fewer keys", sizes=dict(keys=5), is_causal=True),
        case("window on both sides", local_window_size=(3, 1)),
        case("window with fewer keys", sizes=dict(keys=5), local_window_size=(2, 0)),
        case("window before the query", local_window_size=(5, -2)),
        case("window after the query", local_window_size=(-1, 3)),
        case("huge window", local_window_size=10**9),
        case("query lengths", is_causal=True, query_seq_lengths=np.int32([0, 5])),
        case("key lengths", is_causal=True, key_value_seq_lengths=np.int32([0, 5])),
        case("unbatched", sizes=dict(batch=()), is_causal=True, return_residual=True),
        case("unbatched arrays", sizes=dict(batch=()), bias=(4, T, T), mask=WITH_GAPS[0]),
        case("unbatched lengths", sizes=dict(batch=()), key_value_seq_lengths=np.int32([5])),
        case("mask of ranges", mask=SAME_DOCUMENT, is_causal=True, return_residual=True, **LENGTHS),
        case("mask with gaps", mask=WITH_GAPS, local_window_size=4, return_residual=True),
        case("mask of keys", mask=np.arange(T) < np.array([9, 3]).reshape(2, 1, 1, 1)),
        case("mask of queries", mask=np.arange(T)[:, None] < 5),
        case("mask for each head", mask=normal(7, (4, T, T)) > 0),
        case("bias of keys", bias=(2, 1, 1, T), is_causal=True),
        case("bfloat16", sizes=dict(dtype=BF16), is_causal=True, return_residual=True, **LENGTHS),
        case("bfloat16 arrays", sizes=dict(dtype=BF16), bias=(T, T), mask=WITH_GAPS),
        case("float16 mask", sizes=dict(dtype=F16), mask=SAME_DOCUMENT),
    ],
)
def test_it_gives_what_jax_nn_gives(sizes, bias, options):
    arrays = operands(**sizes) + ([] if bias is None else [normal(6, bias)])
    dtype = sizes.get("dtype", F32)
    # A CPU cannot multiply float16 as `jax.nn` asks, so that runs in float32.
    with jax.numpy_dtype_promotion("standard"):  # For its backward pass too.
        wanted = run(jax_nn, [x.astype(F32 if dtype == F16 else x.dtype) for x in arrays], **options)
    wanted = [x.astype(F16) for x in wanted] if dtype == F16 else wanted
    assert_same(run(jaxops.dot_product_attention, arrays, **options), wanted, dtype)


def test_it_has_the_arguments_and_defaults_of_jax_nn():
    ours, theirs = (inspect.signature(x.dot_product_attention).parameters for x in (jaxops, jax.nn))
    assert list(ours)[:5] == list(theirs)[:5]
    assert all((ours[name].kind, ours[name].default) == (x.kind, x.default) for name, x in theirs.items())


def in_float64(q, k, v, visible, bias=0.0, soft_cap=np.inf, factors=1.0):
    """The output, and the gradients of the first three and of the logits."""
    q, k, v = f64(q), f64(k).repeat(2, 2), f64(v).repeat(2, 2)
    dout, scale = f64(normal(5, q.shape)), q.shape[3] ** -0.5
    logits = scale * np.einsum("bthd,bshd->bhts", q, k)
    tanh = np.tanh(logits / soft_cap)
    weights = np.exp((logits if soft_cap == np.inf else soft_cap * tanh) + bias) * visible
    weights /= np.maximum(weights.sum(3, keepdims=True), 1e-300)
    dweights = np.einsum("bthd,bshd->bhts", dout, v) * factors
    dlogits = weights * (dweights - (weights * dweights).sum(3, keepdims=True))
    dproducts = dlogits * (1 - tanh**2) * scale
    dk, dv = (
        np.einsum("bhts,bthd->bshd", a, b).reshape(2, T, 2, 2, 8).sum(3)
        for a, b in ((dproducts, q), (weights * factors, dout))
    )
    out, dq = (np.einsum("bhts,bshd->bthd", a, b) for a, b in ((weights * factors, v), (dproducts, k)))
    return [out, dq, dk, dv, dlogits]


PADDED_IDS = np.where(IDS == 7, -1, IDS)
CAUSAL_DOCUMENTS = SAME_DOCUMENT & np.tri(T, dtype=bool) & (PADDED_IDS >= 0)[:, None, :, None]


@in_the_rest
def test_documents_and_the_cap_on_each_implementation(implementation):
    got = run(jaxops.dot_product_attention, operands(), is_causal=True, segment_ids=PADDED_IDS, soft_cap=1.5)
    assert_near(got, in_float64(*operands(), CAUSAL_DOCUMENTS, soft_cap=1.5)[:4], 2e-4)


@pytest.mark.parametrize("chunk", [pytest.param(5, marks=in_ci), pytest.param(T, marks=in_the_rest)])
def test_the_dense_path_with_every_option(chunk, monkeypatch):
    monkeypatch.setattr(paths, "_CHUNK", 2 * 4 * T * chunk)
    bias, key, mask = normal(6, (2, 4, T, T)), jax.random.key(0), np.arange(T) != 3
    options = dict(is_causal=True, segment_ids=PADDED_IDS, soft_cap=1.0 + chunk / 8, mask=mask)
    dropout = dict(dropout_rate=0.25, dropout_rng=key, broadcast_dropout=False)
    got = run(jaxops.dot_product_attention, [*operands(), bias], **options, **dropout)
    factors = np.asarray(jax.random.bernoulli(key, 0.75, bias.shape)) / 0.75
    assert_near(
        got, in_float64(*operands(), CAUSAL_DOCUMENTS & mask, bias, options["soft_cap"], factors), 1e-4
    )


@in_the_rest
@pytest.mark.parametrize(("mask", "is_dense"), [(SAME_DOCUMENT, False), (WITH_GAPS, True)])
def test_only_a_mask_with_gaps_takes_the_dense_path(mask, is_dense, monkeypatch):
    monkeypatch.setattr(paths, "_formula", lambda args: (args.q * np.nan, args.q[..., 0]))
    out = jaxops.dot_product_attention(*operands(), mask=mask, soft_cap=77.0)  # No other test has this trace.
    assert np.isnan(out).any() == is_dense


@in_the_rest
def test_several_batch_axes_and_narrower_values():
    q, k, v = operands(batch=(3, 2))
    options = dict(mask=WITH_GAPS, is_causal=True)
    lengths, ids = np.int32([[12, 4], [1, 9], [7, 7]]), np.stack([IDS, IDS[::-1], IDS])
    got = jaxops.dot_product_attention(
        q, k, v[..., :3], query_seq_lengths=lengths, segment_ids=ids, **options
    )
    for i in range(3):
        options["mask"] = WITH_GAPS & (ids[i, :, :, None] == ids[i, :, None])[:, None]
        assert_near(
            [got[i]], [f64(jax_nn(q[i], k[i], v[i], query_seq_lengths=lengths[i], **options)[..., :3])], 1e-4
        )


@in_the_rest
@pytest.mark.parametrize("sizes", [dict(queries=0), dict(keys=0), dict(batch=(0,))], ids=str)
def test_empty_arrays(sizes):
    q, k, v = operands(**sizes)
    out = jaxops.dot_product_attention(q, k, v, mask=np.ones((1, 1), bool), is_causal=True)
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)


@in_the_rest
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("spec", [P("x", None, "y"), P("x", "y")], ids=["by head", "by position"])
@pytest.mark.parametrize(
    "options",
    [dict(mask=SAME_DOCUMENT), dict(mask=WITH_GAPS, **LENGTHS), dict(bias=normal(6, (4, T, T)))],
    ids=["ranges", "gaps", "bias"],
)
def test_on_a_mesh(options, spec, kind):
    def step(attention, *arrays):
        return jax.value_and_grad(lambda x: jnp.sin(attention(*x, **options)).sum())(arrays)

    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        got = jax.jit(step, static_argnums=0)(
            jaxops.dot_product_attention, *place(operands(), [spec] * 3, mesh)
        )
    assert_same(*map(jax.tree.leaves, (got, step(jax_nn, *operands()))))


@in_the_rest
def test_on_a_mesh_a_window_gathers_no_keys():
    options = dict(is_causal=True, local_window_size=3, segment_ids=IDS)
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        arrays = place(operands(), [P("x", "y")] * 3, mesh)
        compiled = (
            jax.jit(functools.partial(jaxops.dot_product_attention, **options)).lower(*arrays).compile()
        )
        got = compiled(*arrays)
    assert_same([got], [jax_nn(*operands(), mask=SAME_DOCUMENT, is_causal=True, local_window_size=3)])
    assert {kind for kind, _ in sent(compiled)} == {"collective-permute"}


@in_the_rest
@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_sequences_with_shared_keys_may_take_different_paths(transform):
    q, k, v = operands()
    masks = np.stack([SAME_DOCUMENT[0], WITH_GAPS[0]])

    def attend(q, k, v, mask):
        return jaxops.dot_product_attention(q, k, v, mask=mask)

    if transform == "vmap":
        ours = jax.vmap(attend, (0, None, None, 0))
    else:
        specs = dict(in_specs=(P("x"), P(), P(), P("x")), out_specs=P("x"))
        ours = jax.shard_map(attend, mesh=make_mesh(AxisType.Auto), **specs)
    theirs = jax.vmap(lambda q, k, v, mask: jax_nn(q, k, v, mask=mask), (0, None, None, 0))
    got, want = (run(lambda *x, fn=fn: fn(*x, masks), [q, k[:1], v[:1]]) for fn in (ours, theirs))
    assert_same(got, want)


def traced(**options):
    return jax.make_jaxpr(lambda *x: jaxops.dot_product_attention(*x, **options))(*operands())


@in_ci
def test_flaxs_type_and_precision_reach_the_products():
    with jax.default_matmul_precision(None):
        assert "HIGHEST" not in str(traced(bias=0.0))
        jaxpr = traced(bias=0.0, dtype=BF16, precision=("default", jax.lax.Precision.HIGHEST))
    assert "HIGHEST" in str(jaxpr) and jaxpr.out_avals[0].dtype == BF16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(dropout_rate=0.1), TypeError, "dropout_rng is None"),
        (dict(dropout_rate=1.0), ValueError, "dropout_rate is 1.0"),
        (dict(mask=np.ones((3, T, T))), ValueError, r"mask is float32\[3, 12, 12\]"),
        (dict(segment_ids=IDS[:, 1:]), ValueError, "segment_ids has shape"),
        (dict(implementation="cudnn"), ValueError, "implementation is 'cudnn'"),
        (dict(implementation="gpu", bias=0.0), jaxops.UnsupportedError, "'gpu' with a bias"),
        (dict(implementation="tpu", mask=True), jaxops.UnsupportedError, "'tpu' with a mask"),
        (
            dict(einsum_dot_general=jax.lax.dot_general),
            jaxops.UnsupportedError,
            "einsum_dot_general was given",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        traced(**options)
