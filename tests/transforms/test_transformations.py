"""Every operator under each of JAX's transformations."""

import itertools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import jaxops
from tests.support.implementations import skip_if_jax_is_too_old_for
from tests.support.marks import in_ci, unusual_but
from tests.support.operator_table import (
    ALL,
    DIFFERENTIABLE,
    FURTHER_FORMS,
    OPERATORS,
    assert_close,
    by_reference,
    each_operator,
    expected,
    expected_gradient,
    only_xla,
    stack,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")
CHIPS = {"gpu": ("NVIDIA H100 80GB HBM3", "cuda"), "tpu": ("TPU v5 lite", "tpu")}


def described(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


def test_the_table_has_every_public_operator():
    others = {"Choice", "KVCache", "PagedKVCache", "UnsupportedError", "compat", "explain", "interpret"}
    others |= {"Implementation", "Layout", "Pages", "Pool", "Tuned", "balanced_order", "use_implementation"}
    others |= {"batch_invariant"}
    others |= {"ragged_paged_attention"}  # No TPU kernel takes it, so test_servers_call.py transforms it.
    assert {*jaxops.__all__, *jaxops.compat.__all__} - others == set(ALL) - FURTHER_FORMS


@each_operator(gpu=["kv_cache_update"], tpu=["sum"])
def test_eager_and_jit_agree_and_new_values_never_retrace(implementation, name):
    op = ALL[name]

    @chex.variants(with_jit=True, without_jit=True)
    def check(case):
        jitted = case.variant.type == chex.ChexVariantType.WITH_JIT
        chex.clear_trace_counter()
        call = case.variant(chex.assert_max_traces(lambda x: op(x), n=1) if jitted else op)
        for seed in range(2):
            assert_close(call(op.arguments(seed)), expected(name, seed))

    for variant in check:
        variant(types.SimpleNamespace())


def mapped(op, names):
    """Two calls that differ only in `names`, as the arguments of `vmap` and its `in_axes`."""
    calls = [op.arguments() | {name: op.arguments(seed)[name] for name in names} for seed in range(2)]
    arguments = calls[0] | stack([{name: call[name] for name in names} for call in calls])
    return calls, arguments, ({name: 0 if name in names else None for name in op.arrays},)


def check_vmap(name, names):
    op = ALL[name]
    calls, arguments, in_axes = mapped(op, names)
    got = jax.jit(jax.vmap(op, in_axes))(arguments)
    assert_close(got, stack([by_reference(name)(call) for call in calls]))


@each_operator(gpu=["paged_cache_store"], tpu=["paged_cache_store"], xla=OPERATORS)
@in_ci
def test_vmap_over_every_argument(implementation, name):
    check_vmap(name, list(ALL[name].arrays))


@each_operator([name for name, op in ALL.items() if op.large], tpu=["paged_attention"], xla=OPERATORS)
@in_ci
def test_vmap_with_a_shared_cache(implementation, name):
    op = ALL[name]
    check_vmap(
        name, [x for x, array in op.arrays.items() if array.axes[:2] == "BT" or x in ("page_table", "step")]
    )


@each_operator(xla=["kv_cache_shift"])
@in_ci
def test_vmap_over_each_argument_alone(implementation, name):
    for argument in ALL[name].arrays:
        check_vmap(name, [argument])


@each_operator(xla=["kv_cache_update", "paged_attention"])
@in_ci
def test_nested_vmap(implementation, name):
    op = ALL[name]
    calls, arguments, in_axes = mapped(op, [x for x in op.arrays if x not in op.large])
    outer = {x: op.arguments(2)[x] for x in op.large}
    arguments = stack([arguments, arguments | outer])
    want = stack([stack([by_reference(name)(call | changed) for call in calls]) for changed in ({}, outer)])
    assert_close(jax.jit(jax.vmap(jax.vmap(op, in_axes)))(arguments), want)


@each_operator(gpu=["sum"], xla=["paged_cache_store", "top_k"])
def test_scan(implementation, name):
    op = ALL[name]
    got = jax.lax.scan(lambda _, arguments: (None, op(arguments)), None, stack(map(op.arguments, range(2))))[
        1
    ]
    assert_close(got, stack([expected(name, seed) for seed in range(2)]))


@each_operator(DIFFERENTIABLE, gpu=["kv_cache_shift"], tpu=["kv_cache_shift"], xla=OPERATORS)
@in_ci
def test_the_gradient_under_checkpoint_is_the_references(implementation, name):
    op = ALL[name]
    got = jax.jit(lambda arguments: op.gradient(arguments, jax.checkpoint(op)))(op.arguments())
    assert_close(got, expected_gradient(name))


@each_operator(DIFFERENTIABLE, xla=["lightning_indexer", "sparse_attention"])
@in_ci
def test_gradients_for_each_example(implementation, name):
    op = ALL[name]
    got = jax.jit(jax.vmap(op.gradient))(stack([op.arguments(1), op.arguments()]))
    assert_close(jax.tree.map(lambda x: x[1], got), expected_gradient(name))


@pytest.mark.parametrize("name", [name for name, op in ALL.items() if op.derivative != "formula"])
def test_a_derivative_that_does_not_exist_says_so(name):
    op, arguments = ALL[name], ALL[name].arguments()
    floats = {x: arguments[x] for x in op.floats}
    message = "forward-mode" if op.derivative else f"{name} is for inference"
    with pytest.raises(TypeError, match=message):
        jax.jit(lambda x: jax.jvp(lambda x: op(arguments | x), (x,), (x,))).lower(floats)


@each_operator(gpu=["top_k"], tpu=["top_k"])
def test_eval_shape(implementation, name):
    assert described(jax.eval_shape(ALL[name], ALL[name].arguments())) == described(expected(name))


@each_operator(gpu=["paged_cache_load"], tpu=["paged_cache_load"], xla=OPERATORS)
@in_ci
def test_64_bit_mode_changes_nothing(implementation, name):
    op, want = ALL[name], expected(name)
    wide = {
        x: array.astype(np.int64) if array.dtype == np.int32 else array for x, array in op.arguments().items()
    }
    with jax.enable_x64():
        assert_close(jax.jit(op)(wide), want)


@each_operator(xla=OPERATORS)
@in_ci
def test_transformations_stack_in_64_bit_mode(implementation, name):
    op = ALL[name]
    fn = op.gradient if name in DIFFERENTIABLE else op
    arguments = stack([stack([op.arguments()] * 2)] * 3)
    want = jax.tree.map(lambda x: ((3, 2, *x.shape), x.dtype), jax.eval_shape(fn, op.arguments()))
    with jax.enable_x64():
        assert described(jax.eval_shape(lambda xs: jax.lax.map(jax.vmap(fn), xs), arguments)) == want


@each_operator([name for name, op in ALL.items() if op.written])
def test_a_donated_cache_is_written_in_place(implementation, name):
    op = ALL[name]
    others = op.arguments()
    cache = jnp.array(others.pop(op.written))
    address = cache.unsafe_buffer_pointer()
    got = jax.jit(lambda cache, others: op(others | {op.written: cache}), donate_argnums=0)(cache, others)
    assert_close(got, expected(name))
    assert cache.is_deleted() and got[0].unsafe_buffer_pointer() == address


@only_xla
@each_operator(xla=["kv_cache_update", "paged_attention"])
def test_an_exported_call_gives_the_same(implementation, name):
    exported = jax.export.export(jax.jit(ALL[name]))(ALL[name].arguments())
    assert_close(exported.call(ALL[name].arguments(1)), expected(name, 1))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("chip", "name"),
    unusual_but(
        [("gpu", "paged_cache_store"), ("tpu", "paged_cache_store"), ("tpu", "lightning_indexer")],
        list(itertools.product(CHIPS, OPERATORS)),
    ),
)
@in_ci
def test_a_kernel_is_exported_for_a_chip_that_is_not_there(chip, name):
    skip_if_jax_is_too_old_for(chip)
    kind, platform = CHIPS[chip]
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, None, platform))
    for x64 in (False, True):
        with jax.sharding.use_abstract_mesh(mesh), jaxops.use_implementation(chip), jax.enable_x64(x64):
            exported = jax.export.export(jax.jit(ALL[name]), platforms=[platform])(ALL[name].arguments())
        assert {"gpu": "mosaic_gpu", "tpu": "tpu_custom_call"}[chip] in exported.mlir_module()
