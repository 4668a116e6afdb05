"""The automatic choice on four H100s whose mesh has automatic axes, through the real compiler."""

import math

import jax
import pytest
from jax.sharding import AxisType

from tests.compile.gpu_compiler import compiling_for, devices
from tests.support.growth import USUAL, at_size
from tests.support.meshes import BY_HEAD, BY_QUERY, make_mesh, sent, specs
from tests.support.operator_table import OPERATORS

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "auto, explicit": (AUTO, EXPLICIT), "explicit, auto": (EXPLICIT, AUTO)}


def on_four(name, layout, mesh):
    """The compiled call, the names of its kernels, and the bytes of one device's part of each large array."""
    op, mesh = OPERATORS[name], make_mesh(*MESHES[mesh], devices=devices("h100", 4))
    placed = {x: jax.NamedSharding(mesh, spec) for x, spec in specs(op, layout).items()}
    call, arguments = at_size(name, USUAL)
    arguments = [{x: a.update(sharding=placed[x]) for x, a in part.items()} for part in arguments]
    with compiling_for("h100") as (options, reports), jax.set_mesh(mesh):
        compiled = jax.jit(call, donate_argnums=0).lower(*arguments).compile(options)
    large = [(arguments[0] | arguments[1])[x] for x in op.large]
    shards = [x.update(shape=x.sharding.shard_shape(x.shape), sharding=None) for x in large]
    smallest = min((x.size for x in shards), default=math.inf)
    assert all(size < smallest for kind, size in sent(compiled) if kind != "all-reduce")
    return compiled, {report.name for report in reports}, [x.size * x.dtype.itemsize for x in shards]


@pytest.mark.parametrize(
    ("name", "kernel", "mesh"),
    [
        ("paged_attention", "paged_attention", "auto"),
        ("paged_attention", "paged_attention", "explicit, auto"),
        ("paged_sparse_attention", "sparse_attention", "auto"),
        ("paged_lightning_indexer", "index_scores", "auto, explicit"),
    ],
)
def test_a_cache_is_read_where_it_lies(name, kernel, mesh):
    compiled, kernels, shards = on_four(name, BY_HEAD, mesh)
    assert kernel in kernels
    assert compiled.memory_analysis().temp_size_in_bytes < min(shards)


@pytest.mark.parametrize("mesh", ["auto", "auto, explicit"])
def test_a_donated_cache_is_written_in_place(mesh):
    compiled, kernels, (shard,) = on_four("paged_cache_store", BY_HEAD, mesh)
    memory = compiled.memory_analysis()
    assert kernels == {"paged_cache_store"}
    assert memory.alias_size_in_bytes == shard > memory.temp_size_in_bytes


@pytest.mark.parametrize(
    ("name", "expected", "mesh"),
    [
        ("sparse_attention", {"sparse_attention", "sparse_attention_grad"}, "auto"),
        ("lightning_indexer", {"index_scores", "lightning_indexer_grad"}, "auto, explicit"),
    ],
)
def test_both_passes_run_kernels_and_the_keys_gradient_is_added_up(name, expected, mesh):
    compiled, kernels, _ = on_four(name, BY_QUERY, mesh)
    assert expected <= kernels
    assert "all-reduce" in {kind for kind, _ in sent(compiled)}
