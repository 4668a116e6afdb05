"""Steps through a cache that is sharded by position over eight H100s, through the real compiler."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._cli.bench.sharded_cache import DEVICES, LENGTHS, STEPS, measure
from tests.compile.gpu_compiler import compiling_for, devices
from tests.support.marks import in_the_rest
from tests.support.meshes import make_mesh


@in_the_rest
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("sparse decode", {"paged_cache_store", "index_scores", "sparse_attention"}),
        ("dense decode, heads over 2", {"paged_cache_store", "paged_attention"}),
    ],
)
def test_a_step_runs_the_kernels_on_its_part_and_copies_no_pool(name, kernels):
    with compiling_for("h100") as (options, reports):
        short = measure(STEPS[name], LENGTHS[0], devices("h100", DEVICES), options)
    long = measure(STEPS[name], LENGTHS[1], devices("h100", DEVICES))
    assert kernels <= {report.name for report in reports}
    for figures in (short, long):
        assert 1 <= figures.over_its_part <= 1.1
    # The smallest pool, of the index keys' scales, is about a 200th of the cache.
    assert long.scratch < long.cache / DEVICES / 200
    assert 0 < short.received == long.received


@in_the_rest
@pytest.mark.parametrize(("page_size", "takes_the_kernel"), [(64, True), (16, False)])
def test_on_automatic_axes_no_kernel_is_taken_that_would_copy_the_smaller_pages(page_size, takes_the_kernel):
    mesh = make_mesh(AxisType.Auto, devices=devices("h100", 4))

    def placed(dtype, *shape, spec=()):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    pages = placed(jnp.bfloat16, 1 << 15, 2, page_size, 128, spec=(None, None, ("x", "y")))
    q, table, lengths = placed(jnp.bfloat16, 2, 1, 8, 128), placed(jnp.int32, 2, 64), placed(jnp.int32, 2)
    with compiling_for("h100") as (options, reports), jax.set_mesh(mesh):
        compiled = jax.jit(jaxops.paged_attention).lower(q, pages, pages, table, lengths).compile(options)
    assert ("paged_attention" in {report.name for report in reports}) == takes_the_kernel
    assert compiled.memory_analysis().temp_size_in_bytes < pages.size * 2 / 4 / 4
