"""Which shardings are served, which are refused, and what the automatic choice does on a mesh."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxops
from tests.support.implementations import skip_unless_on_a_cpu_with_its_kernels
from tests.support.marks import in_ci
from tests.support.meshes import BY_HEAD, BY_QUERY, make_mesh, place, sent, specs
from tests.support.operator_table import ALL, assert_close, expected, expected_gradient
from tests.support.oracle import assert_same, normal

pytestmark = [in_ci, pytest.mark.usefixtures("quick_compiles")]
P = jax.P
HEADS, PAGE_HEADS = P(None, None, "y"), P(None, None, "y")


def compile_with(name, kind, shardings, **changes):
    mesh, op = make_mesh(kind), ALL[name]
    arguments = place(op.arguments() | changes, dict.fromkeys([*op.arrays, *changes], P()) | shardings, mesh)
    with jax.set_mesh(mesh):
        return jax.jit(op).lower(arguments).compile(), arguments


@pytest.mark.parametrize(
    ("name", "shardings", "message"),
    [
        (
            "paged_attention",
            {"q": P(None, "x")},
            r"q has its queries sharded over 'x'.*sequence or head.*reshard\(q",
        ),
        (
            "paged_attention",
            {"q": HEADS},
            "k_pages has its heads unsharded, but q .* each call would copy it",
        ),
        ("paged_attention", {"k_pages": PAGE_HEADS}, "v_pages has its heads unsharded, but k_pages"),
        (
            "paged_attention",
            {"q": P(None, None, ("x", "y"))},
            "the 2 of k_pages do not divide by 4.* 2 times",
        ),
        (
            "paged_attention",
            {"q": P("y"), "k_pages": PAGE_HEADS},
            "q has its sequences sharded over 'y', but k_pages",
        ),
        ("paged_cache_load", {"pages": P("x")}, "pages has its layers sharded over 'x'"),
        (
            "paged_attention",
            {"k_pages": P(None, None, None, "x")},
            "v_pages has its positions unsharded, but k_pages .* the same way",
        ),
        ("kv_cache_update", {"cache": P(None, None, "x")}, "cache has its positions .* Make the cache with"),
        ("lightning_indexer", {"k": P(None, None, "x")}, r"k has an inner axis .* jax.reshard\(k, "),
        ("lightning_indexer", {"q": P("x"), "weights": P("y")}, "weights .* over 'y', but q .* the same way"),
        ("top_k", {"x": P(None, None, "x")}, r"x has an inner axis sharded .* jax.reshard\(x, "),
        ("quant_rms_norm", {"x": P(None, None, "x")}, r"x has an inner axis sharded"),
    ],
)
def test_a_sharding_that_cannot_be_served_is_refused_with_the_fix(name, shardings, message):
    with pytest.raises(ValueError, match=message):
        compile_with(name, AxisType.Explicit, shardings)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_pool_is_never_gathered_along_its_pages(kind):
    pages = np.zeros((2, 18, 2, 8, 32), np.float32)
    with pytest.raises(
        (ValueError, jax.errors.JaxRuntimeError), match=r"pages has its pages sharded .* jax.shard_map"
    ):
        compile_with("paged_cache_load", kind, {"pages": P(None, "x")}, pages=pages)


def test_keys_that_xla_has_sharded_by_channel_are_gathered_with_a_warning():
    with pytest.warns(UserWarning, match="lightning_indexer_grad gathers its keys"):
        compiled, arguments = compile_with("lightning_indexer_grad", AxisType.Auto, {"k": P(None, None, "x")})
    assert_close(compiled(arguments), expected("lightning_indexer_grad"))


@pytest.mark.parametrize(
    ("name", "kind", "shardings"),
    [
        (
            "paged_attention",
            AxisType.Explicit,
            {"k_pages": PAGE_HEADS, "v_pages": PAGE_HEADS, "lengths": P("x")},
        ),
        ("paged_attention", AxisType.Auto, {"k_pages": PAGE_HEADS, "v_pages": PAGE_HEADS, "q": P("y", "x")}),
        ("kv_cache_update", AxisType.Explicit, {"cache": P(None, "x"), "update": P(None, "x", "y")}),
    ],
)
def test_small_operands_follow_the_cache(name, kind, shardings):
    compiled, arguments = compile_with(name, kind, shardings)
    assert_close(compiled(arguments), expected(name))
    assert all(size <= arguments.get("q", arguments.get("update")).size for _, size in sent(compiled))


def test_query_heads_that_share_one_key_head_divide_without_it():
    op = ALL["paged_attention"]
    one_head = {x: op.arguments()[x][:, :, :1] for x in op.large} | {"v_scale": np.float32(2)}
    compiled, arguments = compile_with(
        "paged_attention", AxisType.Explicit, {"q": P(None, None, ("x", "y"))}, **one_head
    )
    assert_close(compiled(arguments), jax.jit(op)(op.arguments() | one_head))
    assert not sent(compiled)


def test_mesh_axes_of_size_1_refuse_nothing():
    mesh = jax.make_mesh((1, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=make_mesh().devices.flat[:2])
    op = ALL["kv_cache_shift"]
    arguments = place(op.arguments(), specs(op, {"S": "x", "G": "y"}), mesh)
    (cache,) = op(arguments)
    assert_close([cache], expected("kv_cache_shift"))
    assert jax.typeof(cache) == jax.typeof(arguments["cache"])


MIXED = {
    "auto, explicit": (AxisType.Auto, AxisType.Explicit),
    "explicit, auto": (AxisType.Explicit, AxisType.Auto),
}


@pytest.mark.parametrize("types", MIXED)
def test_a_mesh_with_automatic_and_explicit_axes_sends_no_cache(types):
    op, mesh = ALL["paged_attention"], make_mesh(*MIXED[types])
    arguments = place(op.arguments(), specs(op, BY_HEAD), mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(op).lower(arguments).compile()
    assert_close(compiled(arguments), expected("paged_attention"))
    assert not sent(compiled)


@pytest.mark.parametrize("types", MIXED)
def test_a_mesh_with_automatic_and_explicit_axes_adds_up_the_keys_gradient(types):
    op, mesh = ALL["sparse_attention"], make_mesh(*MIXED[types])
    with jax.set_mesh(mesh):
        got = jax.jit(op.gradient)(place(op.arguments(), specs(op, BY_QUERY), mesh))
    assert_close(got, expected_gradient("sparse_attention"))


def test_a_mixed_mesh_that_is_not_set_warns_that_xla_decides():
    op, mesh = ALL["paged_attention"], make_mesh(AxisType.Auto, AxisType.Explicit)
    with pytest.warns(UserWarning, match=r"XLA may gather k_pages along \('x',\).*jax.set_mesh"):
        got = jax.jit(op)(place(op.arguments(), specs(op, BY_HEAD), mesh))
    assert_close(got, expected("paged_attention"))


def test_automatic_axes_inside_a_shard_map_over_the_others():
    op, mesh = ALL["lightning_indexer_grad"], make_mesh(AxisType.Auto)
    call = jax.shard_map(op, in_specs=(specs(op, {"B": "x"}),), out_specs=P("x"), axis_names={"x"})
    arguments = place(op.arguments(), specs(op, BY_QUERY), mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(call).lower(arguments).compile()
    assert_close(compiled(arguments), expected("lightning_indexer_grad"))
    assert {kind for kind, _ in sent(compiled)} == {"all-reduce"}


@pytest.mark.cpu
def test_a_cpu_kernel_runs_on_the_shards_of_automatic_axes():
    skip_unless_on_a_cpu_with_its_kernels()
    compiled, arguments = compile_with(
        "paged_attention", AxisType.Auto, specs(ALL["paged_attention"], BY_HEAD)
    )
    assert_close(compiled(arguments), expected("paged_attention"))
    assert "jaxops_" in compiled.as_text() and not sent(compiled)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_fewer_key_heads_than_devices_are_refused_with_a_fix_that_works(kind):
    def create(kv_heads):
        return jaxops.PagedKVCache.create(
            layers=1, pages=4, sequences=1, max_len=64, kv_heads=kv_heads, head_dim=8, dtype=jnp.float32
        )

    def step(cache, q, kv):
        return cache.extend(3)[0].write(0, kv, kv).attend(0, q)

    q, kv, heads = normal(0, (1, 3, 8, 8)), normal(1, (1, 3, 2, 8)), ("x", "y")
    want = np.asarray(jax.jit(step)(create(2), q, kv))
    with jax.set_mesh(make_mesh(kind)):
        with pytest.raises(
            ValueError, match=r"4 devices, but the cache has 2 .* kv_heads=4, .*repeat\(x, 2, "
        ):
            jax.eval_shape(lambda: create(2)).partition_specs(heads=heads)
        shardings = jax.eval_shape(lambda: create(4)).partition_specs(heads=heads)
        cache = jax.jit(lambda: create(4), out_shardings=shardings)()
        q, kv = jax.device_put((q, np.repeat(kv, 2, axis=-2)), P(None, None, heads))
        assert_close([jax.jit(step)(cache, q, kv)], [want])


def test_fewer_sequences_than_devices_are_refused_with_the_fix():
    cache = jaxops.KVCache.create(layers=1, sequences=3, max_len=8, kv_heads=1, head_dim=8)
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match=r"has 3 sequences.* sequences=4"):
        cache.partition_specs(sequences="x")


def test_explicit_axes_inside_a_shard_map_over_the_others():
    op, mesh = ALL["paged_attention"], make_mesh()
    call = jax.shard_map(op, mesh=mesh, out_specs=P("x"), axis_names={"x"})
    with jax.set_mesh(mesh), warnings.catch_warnings(action="error", category=UserWarning):
        assert_close(
            jax.jit(call)(place(op.arguments(), specs(op, BY_HEAD), mesh)), expected("paged_attention")
        )


def test_a_users_own_query_shards_get_a_summed_gradient_of_the_keys():
    op, mesh = ALL["lightning_indexer"], make_mesh()

    def shard(arguments):
        query = 2 * jax.lax.axis_index("y") + jnp.arange(2)[None]
        q_lengths, k_lengths = (arguments.pop(x)[:, None] for x in ("q_lengths", "k_lengths"))
        end = jnp.where(query < q_lengths, k_lengths - q_lengths + query + 1, 0)
        return op(arguments | {"causal": False, "key_range": (0, end)})

    call = jax.shard_map(shard, mesh=mesh, out_specs=P("x", "y"))
    with jax.set_mesh(mesh):
        got = jax.jit(lambda x: op.gradient(x, call))(place(op.arguments(), specs(op, BY_QUERY), mesh))
    assert_close(got, expected_gradient("lightning_indexer"))


def test_the_devices_partial_sums_are_not_rounded(implementation):
    x = np.float32([[256, 1], [-256, 1]]).astype(jnp.bfloat16)
    assert_same(jaxops.sum(place(x, P("x"), make_mesh())), 2)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_checkify_sees_into_a_sharded_call(kind):
    op, mesh = ALL["paged_cache_load"], make_mesh(kind)
    with jax.set_mesh(mesh):
        call = jax.jit(checkify.checkify(op))
        for last, message in [(16, None), (17, "page_table has a page id outside [0, 17)")]:
            arguments = op.arguments() | {"page_table": np.int32([[0, 1], [last, 2]])}
            error = call(place(arguments, specs(op, BY_HEAD), mesh))[0].get()
            assert message in error if message else error is None


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a chip runs the kernel")
def test_an_interpreted_kernel_on_automatic_axes_is_refused_with_the_fix(kernel):
    with pytest.raises(jaxops.UnsupportedError, match=r"explicit axes, or a call inside jax.shard_map"):
        compile_with("paged_cache_load", AxisType.Auto, {})
