"""Keys that come sharded by position, and the warm-up loss on shards of its heads."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._cli.bench import layer_memory
from tests.support import sparse_oracle
from tests.support.indexer_oracle import assert_near
from tests.support.losses import dense, warmup_operands
from tests.support.marks import in_ci, in_the_rest, usual_on
from tests.support.meshes import make_mesh, place, sent, spec, specs
from tests.support.operator_table import OPERATORS, assert_close, expected, expected_gradient
from tests.support.oracle import normal

pytestmark = [
    in_ci,
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

P = jax.P
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"explicit": (EXPLICIT,), "auto": (AUTO,), "mixed": (EXPLICIT, AUTO), "mixed back": (AUTO, EXPLICIT)}
BY_POSITION = {"B": "x", "T": "y", "S": "y"}
TAKE_KEYS = [name for name, op in OPERATORS.items() if "k" in op.large]


def compiled_on(mesh, fn, arguments, in_specs):
    """The results, and the collectives that gave them."""
    with jax.set_mesh(mesh):
        arguments = place(arguments, in_specs, mesh)
        compiled = jax.jit(fn).lower(arguments).compile()
        return compiled(arguments), sent(compiled)


def assert_sharded_as(arrays, in_specs, mesh):
    for x, wanted in zip(jax.tree.leaves(arrays), jax.tree.leaves(in_specs), strict=True):
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, wanted), x.ndim)


@pytest.fixture
def where_it_runs(implementation, types):
    """The interpreters need explicit axes. On others the test must end in that refusal."""
    if implementation in ("gpu", "tpu") and jax.default_backend() == "cpu" and AUTO in MESHES[types]:
        return pytest.raises(jaxops.UnsupportedError, match="the interpreter needs explicit axes")
    return contextlib.nullcontext()


def layer(arguments, **masks):
    """Every operator that takes keys. A collective shows by its size which array of keys it moves."""
    *indexer, q, k, v = arguments
    scores, indices = jaxops.lightning_indexer(*indexer, top_k=3, **masks)
    out, lse = jaxops.merge_attention(
        jaxops.sparse_attention(q, k, v, indices, return_lse=True),
        jaxops.range_attention(q, k, v, window=5, return_lse=True, **masks),
    )
    losses = jaxops.indexer_kl_loss(scores, indices, q, k, lse=lse) + jaxops.indexer_warmup_loss(
        *indexer, q, k, **masks
    )
    return (out**2).sum() + losses.sum()


@pytest.mark.parametrize(
    "types", ["explicit", *(pytest.param(x, marks=in_the_rest) for x in ("auto", "mixed"))]
)
def test_a_layer_gathers_each_array_of_keys_once_and_scatters_its_gradient(types):
    mesh, masks = make_mesh(*MESHES[types]), {"compression": 2, "q_positions": jaxops.balanced_order(16, 2)}
    arguments = (*warmup_operands(2, 16, 8, (2, 20), dim=12)[:5], normal(3, (2, 8, 2, 14)))
    in_specs = (P("x", "y"),) * 6
    step = jax.grad(lambda arguments: layer(arguments, **masks))
    got, collectives = compiled_on(mesh, step, arguments, in_specs)
    assert_close(got, jax.jit(jaxops.use_implementation("reference")(step))(arguments))
    assert_sharded_as(got, in_specs, mesh)

    index_k, k, v = (arguments[i].size // 2 for i in (1, 4, 5))
    scattered = [index_k, k, v] * 2  # Two calls each have a part of each gradient.
    wanted = [("all-gather", n) for n in (index_k, k, v)] + [("reduce-scatter", n // 2) for n in scattered]
    large = [x for x in collectives if x[1] > 16]
    assert set(large) == set(wanted)
    assert types == "mixed" or len(large) == len(wanted)  # There each call gathers for itself.


@in_the_rest
@pytest.mark.parametrize("types", MESHES)
@pytest.mark.parametrize("name", TAKE_KEYS)
def test_each_operator_by_position(implementation, name, types, where_it_runs):
    with where_it_runs:
        op, mesh = OPERATORS[name], make_mesh(*MESHES[types])
        step = lambda x: (op(x), op.gradient(x))  # noqa: E731
        (results, gradients), _ = compiled_on(mesh, step, op.arguments(), specs(op, BY_POSITION))
        assert_close((results, gradients), (expected(name), expected_gradient(name)))
        if implementation != "reference":
            assert_sharded_as(results, [spec(axes, BY_POSITION) for axes in op.results], mesh)


@pytest.mark.parametrize(
    ("layout", "scattered"),
    [
        ({"S": "y"}, False),
        ({"T": "x", "S": ("x", "y")}, True),
        pytest.param({"T": "y", "S": ("x", "y")}, False, marks=in_the_rest),
        pytest.param({"T": ("y", "x"), "S": ("x", "y")}, True, marks=in_the_rest),
        pytest.param({"T": "x", "H": "y", "S": ("y", "x")}, True, marks=in_the_rest),
    ],
    ids=str,
)
def test_keys_need_not_be_sharded_as_the_queries_are(layout, scattered):
    op, mesh = OPERATORS["lightning_indexer_grad"], make_mesh()
    got, collectives = compiled_on(mesh, op, op.arguments(), specs(op, layout))
    assert_close(got, expected("lightning_indexer_grad"))
    assert_sharded_as(got, [spec(axes, layout) for axes in op.results], mesh)
    assert scattered == any(kind == "reduce-scatter" for kind, _ in collectives)


def warm_up_on(mesh, in_specs, heads=(4, 2), lse=None):
    """Checks the loss and its gradients, and returns the collectives. One head's sink dwarfs its logits."""
    arguments = warmup_operands(1, 8, 6, (4, 20), heads)
    options = {"sinks": np.float32([200, 0, 1, -np.inf]) + 200, "lse": lse, "causal": False}
    got, collectives = compiled_on(mesh, lambda x: dense(*x, **options), arguments, in_specs)
    assert_near(got, sparse_oracle.indexer_warmup_loss(*arguments, **options), 2e-4)
    return collectives


@pytest.mark.parametrize(
    "types", ["explicit", "auto", "mixed", pytest.param("mixed back", marks=in_the_rest)]
)
@usual_on("reference", "xla")
def test_the_warm_up_adds_up_shards_of_heads_and_gathers_no_queries(implementation, types, where_it_runs):
    with where_it_runs:
        by_head = P(None, "x", "y")
        collectives = warm_up_on(
            make_mesh(*MESHES[types]), (by_head, P(None, "x"), *[by_head] * 3, P(None, "x"))
        )
        if implementation != "reference":
            index_k, k = 6 * 20, 6 * 32
            assert {size for kind, size in collectives if kind == "all-gather"} == {index_k, k}
            assert {kind for kind, _ in collectives} == {"all-gather", "all-reduce", "reduce-scatter"}


EVERY_DEVICE = P(None, None, ("x", "y"))


@pytest.mark.parametrize(
    ("indexer", "q", "heads", "types"),
    [
        (P(None, None, "x"), EVERY_DEVICE, (4, 1), "explicit"),
        (
            P(),
            EVERY_DEVICE,
            (4, 2),
            "explicit",
        ),  # Two key heads do not divide by four, so these are gathered.
        pytest.param(EVERY_DEVICE, P(), (4, 2), "explicit", marks=in_the_rest),
        pytest.param(P(None, "x"), EVERY_DEVICE, (4, 4), "explicit", marks=in_the_rest),
        pytest.param(EVERY_DEVICE, EVERY_DEVICE, (4, 1), "mixed", marks=in_the_rest),
    ],
)
def test_the_warm_up_takes_any_sharding_of_heads_with_a_given_lse(indexer, q, heads, types):
    """The log-sum-exp is so large that the mass underflows, so the devices must rescale it alike."""
    lse = 200 + 3 * normal(6, (1, 8, 4))
    warm_up_on(
        make_mesh(*MESHES[types]), (indexer, P(), indexer, q, P(), P(*indexer.partitions[:2])), heads, lse
    )


@in_the_rest
@pytest.mark.parametrize("heads", [1, 2, 4, 8])
def test_the_warm_up_at_128k_tokens_takes_at_most_3_gib_on_each_of_8_cpus(heads):
    build = layer_memory.warm_up_on_eight_cpus().contenders[f"jaxops, context {8 // heads} x heads {heads}"]
    assert 0 < build().scratch <= 3 << 30
