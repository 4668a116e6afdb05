"""Every operator on four devices: explicit axes, a user's `shard_map`, and automatic axes."""

import jax
import pytest
from jax.sharding import AxisType

from tests.support.marks import in_ci
from tests.support.meshes import BY_HEAD, BY_QUERY, make_mesh, place, sent, spec, specs
from tests.support.operator_table import (
    ALL,
    DIFFERENTIABLE,
    OPERATORS,
    assert_close,
    each_operator,
    expected,
    expected_gradient,
    only_xla,
    stack,
)

pytestmark = [in_ci, pytest.mark.usefixtures("quick_compiles")]

BY_QUERIES = [name for name, op in ALL.items() if "T" in op.divides]
# Every cache and every array of keys in the table is larger than this, even on one device.
ACTIVATION = ALL["paged_attention"].arguments()["q"].size
SILENT_BY_HEAD = {"kv_cache_update", "kv_cache_shift", "paged_cache_load", "paged_attention"}
SILENT_BY_HEAD |= {"sparse_attention", "paged_sparse_attention", "range_attention", "merge_attention"}
SILENT_BY_QUERY = {x for x in OPERATORS if x not in ("sum", "lightning_indexer_grad")}


def run(fn, arguments, mesh):
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(arguments).compile()
        return compiled(arguments), sent(compiled)


def assert_sharded(arrays, axes, layout, mesh):
    for x, names in zip(arrays, axes, strict=True):
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec(names, layout)), x.ndim)


def gathers_heads(implementation, name):
    """This loss adds over the heads as it goes, and a reference knows nothing of other devices."""
    return (implementation, name) == ("reference", "indexer_warmup_loss")


def check_on_shards(name, layout, kind, silent, may_gather=False):
    op, mesh = ALL[name], make_mesh(kind)
    got, collectives = run(op, place(op.arguments(), specs(op, layout), mesh), mesh)
    assert_close(got, expected(name))
    assert_sharded(got, op.results, layout, mesh)
    adds_up_keys = name.endswith("_grad")
    if ("H" in op.divides or "H" not in layout) and not may_gather:
        assert all(
            size <= ACTIVATION or (adds_up_keys and what == "all-reduce") for what, size in collectives
        )
    assert not (name in silent and collectives)


@each_operator(gpu=["paged_cache_store"], tpu=["paged_attention"])
def test_explicit_by_sequence_and_head(implementation, name):
    check_on_shards(name, BY_HEAD, AxisType.Explicit, SILENT_BY_HEAD, gathers_heads(implementation, name))


@each_operator(BY_QUERIES, tpu=["sum"])
def test_explicit_by_sequence_and_query(implementation, name):
    check_on_shards(name, BY_QUERY, AxisType.Explicit, SILENT_BY_QUERY)


@only_xla
@each_operator(xla=[name for name, op in OPERATORS.items() if op.large])
def test_automatic_by_sequence_and_head(implementation, name):
    check_on_shards(name, BY_HEAD, AxisType.Auto, SILENT_BY_HEAD)


@only_xla
@each_operator(BY_QUERIES, xla=["top_k", "add_quant_rms_norm", "lightning_indexer_grad"])
def test_automatic_by_sequence_and_query(implementation, name):
    check_on_shards(name, BY_QUERY, AxisType.Auto, SILENT_BY_QUERY)


def check_gradient(name, layout, kind, may_gather=False):
    op, mesh = ALL[name], make_mesh(kind)
    got, collectives = run(op.gradient, place(op.arguments(), specs(op, layout), mesh), mesh)
    assert_close(got, expected_gradient(name))
    if kind == AxisType.Explicit:
        assert_sharded(got.values(), [op.arrays[x].axes for x in got], layout, mesh)
    is_divided = ("H" in op.divides or "H" not in layout) and not may_gather
    if (kind == AxisType.Explicit or op.derivative == "reverse") and is_divided:
        assert all(size <= ACTIVATION or what == "all-reduce" for what, size in collectives)


@each_operator(DIFFERENTIABLE, xla=["paged_cache_store", "kv_cache_update", "add_dynamic_quant_rms_norm"])
def test_the_gradient_by_sequence_and_head(implementation, name):
    check_gradient(name, BY_HEAD, AxisType.Explicit, gathers_heads(implementation, name))


@each_operator([x for x in DIFFERENTIABLE if x in BY_QUERIES], xla=["top_k", "lightning_indexer"])
def test_the_gradient_by_sequence_and_query_adds_up_the_keys(implementation, name):
    check_gradient(name, BY_QUERY, AxisType.Explicit)


@only_xla
@each_operator(DIFFERENTIABLE, xla=["kv_cache_shift"])
def test_the_gradient_on_automatic_axes(implementation, name):
    check_gradient(name, BY_QUERY if name in BY_QUERIES else BY_HEAD, AxisType.Auto)


@each_operator(xla=["kv_cache_update", "top_k", "paged_cache_load"])
def test_placed_arrays_need_neither_jit_nor_an_ambient_mesh(implementation, name):
    op = ALL[name]
    assert_close(op(place(op.arguments(), specs(op, BY_HEAD), make_mesh())), expected(name))


@each_operator(xla=["paged_cache_store", "paged_attention", "sum"])
def test_vmap_over_a_sharded_axis_sends_nothing(implementation, name):
    """This is how each device gets a pool and a table of its own."""
    op, mesh = ALL[name], make_mesh()
    arguments = stack([op.arguments(seed) for seed in range(2)])
    got, collectives = run(jax.vmap(op), place(arguments, dict.fromkeys(arguments, jax.P("x")), mesh), mesh)
    assert_close(got, stack([expected(name, seed) for seed in range(2)]))
    assert not collectives


def inside_shard_map(op, mesh):
    """By sequence, and by head where that is the caller's own business. A pool is written by all alike."""
    layout = {"G": "y"} if op.written == "pages" else BY_HEAD if op.divides == "BH" else {"B": "x"}
    out_specs = [spec(axes, layout) for axes in op.results]
    return jax.shard_map(op, mesh=mesh, in_specs=(specs(op, layout),), out_specs=out_specs), specs(op, layout)


@each_operator(gpu=["kv_cache_update"], tpu=["top_k"], xla=["paged_attention", "kv_cache_update"])
def test_inside_a_checked_shard_map(implementation, name):
    op, mesh = ALL[name], make_mesh()
    call, in_specs = inside_shard_map(op, mesh)
    assert_close(run(call, place(op.arguments(), in_specs, mesh), mesh)[0], expected(name))


@each_operator()
def test_shard_maps_checks_hold_for_results_and_gradients(implementation, name):
    op, mesh = ALL[name], make_mesh()
    call, in_specs = inside_shard_map(op, mesh)
    arguments = place(op.arguments(), in_specs, mesh)
    with jax.set_mesh(mesh):
        jax.eval_shape(lambda x: op.gradient(x, call) if name in DIFFERENTIABLE else call(x), arguments)
        with pytest.raises(ValueError, match="replicat"):  # The results are known to differ between devices.
            jax.eval_shape(jax.shard_map(op, in_specs=(in_specs,), out_specs=jax.P()), arguments)


@each_operator(DIFFERENTIABLE, xla=["paged_cache_load"])
def test_the_gradient_inside_a_checked_shard_map(implementation, name):
    op, mesh = ALL[name], make_mesh()
    call, in_specs = inside_shard_map(op, mesh)
    got, _ = run(lambda x: op.gradient(x, call), place(op.arguments(), in_specs, mesh), mesh)
    assert_close(got, expected_gradient(name))
