"""What the manual promises of `jax.export`, and the limit that it states."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support import oracle
from tests.support.devices import laid_out_for
from tests.support.marks import unusual, unusual_case
from tests.support.meshes import BY_HEAD, make_mesh, place, specs
from tests.support.operator_table import (
    ALL,
    SIZES,
    assert_close,
    each_operator,
    expected,
    expected_gradient,
    only_xla,
)
from tests.support.oracle import BF16, FP8, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")
CACHE = {"layers": 1, "sequences": 1, "max_len": np.int64(32), "kv_heads": 1, "head_dim": 32}


def paged():
    cache = jaxops.PagedKVCache.create(pages=2, page_size=32, dtype=FP8, k_scale=2, **CACHE)
    return cache.with_pool("index", heads=1, head_dim=8)


@pytest.mark.parametrize(
    "create",
    [paged, unusual_case(functools.partial(jaxops.KVCache.create, **CACHE))],
    ids=["paged", "contiguous"],
)
def test_a_step_that_takes_a_cache_is_serialised(create):
    pytest.importorskip("flatbuffers", reason="jax serialises with flatbuffers")

    def step(cache, q, kv):
        cache = cache.extend(1)[0].write(0, kv, kv)
        return cache, cache.attend(0, q)

    with laid_out_for("tpu"):
        cache = create()
    q, kv = normal(0, (2, 1, 1, 1, 32)), normal(1, (2, 1, 1, 1, 32), FP8).astype(BF16)
    loaded = jax.export.deserialize(jax.export.export(jax.jit(step))(cache, q[0], kv[0]).serialize())
    call = jax.jit(loaded.call)
    cache, out = call(call(cache, q[0], kv[0])[0], q[1], kv[1])
    assert cache.lengths.tolist() == [2]
    np.testing.assert_allclose(out[0, 0], oracle.attend(q[1, 0, 0], kv[:, 0, 0], kv[:, 0, 0])[0], atol=3e-2)


@only_xla
@each_operator(xla=["sparse_attention", "paged_cache_store"])
def test_a_call_on_automatic_axes_is_exported(implementation, name):
    op, mesh = ALL[name], make_mesh(AxisType.Auto)
    takes_cache = any(word in name for word in ("paged", "cache"))
    with jax.set_mesh(mesh):
        arguments = place(op.arguments(), specs(op, BY_HEAD), mesh)
        with pytest.warns(match="XLA may gather") if takes_cache else contextlib.nullcontext():
            exported = jax.export.export(jax.jit(op))(arguments)
        assert_close(exported.call(arguments), expected(name))


@unusual
def test_a_gradient_on_automatic_axes_is_exported():
    op, mesh = ALL["sparse_attention"], make_mesh(AxisType.Auto)
    with jax.set_mesh(mesh):
        arguments = place(op.arguments(), specs(op, BY_HEAD), mesh)
        got = jax.export.export(jax.jit(op.gradient))(arguments).call(arguments)
    assert_close(got, expected_gradient("sparse_attention"))


@pytest.mark.parametrize("name", ALL)
def test_a_symbolic_size_works_or_is_refused_by_name(name):
    op, (size,) = ALL[name], jax.export.symbolic_shape("n")
    for axis in "BT":
        shapes = {
            argument: jax.ShapeDtypeStruct([size if x == axis else SIZES[x] for x in array.axes], array.dtype)
            for argument, array in op.arrays.items()
        }
        named = [argument for argument, array in op.arrays.items() if axis in array.axes]
        if name.startswith(("sum", "key_range", "merge_attention")):
            assert_close(jax.export.export(jax.jit(op))(shapes).call(op.arguments()), expected(name))
        elif named:
            with pytest.raises(
                ValueError, match=f"{op.function.__name__} cannot take the symbolic sizes in .*{named[0]}"
            ):
                jax.export.export(jax.jit(op))(shapes)


def test_a_cache_refuses_a_symbolic_number_of_rows():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, t, 1, 32"), jnp.float32)
    with pytest.raises(ValueError, match="write cannot take the symbolic sizes in k, v"):
        jax.export.export(jax.jit(lambda cache, kv: cache.write(0, kv, kv)))(paged(), rows)
