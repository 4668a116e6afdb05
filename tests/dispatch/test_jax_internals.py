"""A jax that lacks one of the private names which jaxops uses loses one feature, with a clear error."""

import ast
import contextlib
import importlib
import pathlib
import subprocess
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxops
from jaxops._core import jax_internals
from jaxops._core.jax_internals import INTERPRETERS_NEED
from tests.support.devices import H100, on
from tests.support.implementations import running
from tests.support.marks import in_the_rest, needs_the_kernels
from tests.support.meshes import make_mesh, place

pytestmark = pytest.mark.usefixtures("quick_compiles")
CACHE, UPDATE = np.zeros((2, 2, 8, 128), np.float32), np.ones((2, 2, 1, 128), np.float32)
WANT = np.where(np.arange(8)[:, None] == 3, 1.0, np.float64(CACHE))


def update(cache, rows, step=3):
    return jaxops.kv_cache_update(cache, rows, step, axis=-2)


def on_one_device():
    return update(CACHE, UPDATE)


def under_checkify():
    error, _ = checkify.checkify(update)(CACHE, UPDATE, 9)
    assert "step puts rows outside" in error.get()
    return checkify.checkify(update)(CACHE, UPDATE)[1]


def on_mesh(fn, *types):
    mesh = make_mesh(*types)
    with jax.set_mesh(mesh):
        return jax.jit(fn)(*place((CACHE, UPDATE), (jax.P("x"),) * 2, mesh))


def on_explicit_axes():
    return on_mesh(update)


def on_automatic_axes():
    return on_mesh(update, AxisType.Auto)


def on_mixed_axes():
    return on_mesh(update, AxisType.Explicit, AxisType.Auto)


def under_sharded_vmap():
    return on_mesh(jax.vmap(update))


def in_checked_shard_map():
    return on_mesh(jax.shard_map(update, out_specs=jax.P("x")))


def in_unchecked_shard_map():
    return on_mesh(jax.shard_map(update, out_specs=jax.P("x"), check_vma=False))


def interpreted():
    with running("tpu"):
        return update(CACHE, UPDATE)


def interpreted_under_checkpoint():
    with running("tpu"):
        return jax.vjp(jax.checkpoint(update), CACHE, UPDATE)[0]


def gpu_interpreted():
    with running("gpu"):
        return update(CACHE, UPDATE)


def gpu_interpreted_on_a_mesh():
    with running("gpu"):
        return on_mesh(update)


def mending_the_compilation_cache():
    jax_internals.is_whole_cache_entry(b"")


GPU_CALLBACKS = "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks"
# Each private name, the feature that is lost with it, and the nearest one that is not.
INTERNALS = {
    "jax._src.checkify:error_checks": (None, under_checkify),
    "jax._src.checkify:check_p": (None, under_checkify),
    "jax._src.config:_check_vma": (in_checked_shard_map, in_unchecked_shard_map),
    "jax._src.core:ShapedArray.update_manual_axis_type": (in_checked_shard_map, in_unchecked_shard_map),
    "jax._src.core:get_axis_env": (under_sharded_vmap, on_explicit_axes),
    "jax._src.core:remove_explicit_mesh_axis_names": (under_sharded_vmap, on_explicit_axes),
    "jax._src.core:AxisEnv.explicit_mesh_axis_names": (under_sharded_vmap, on_explicit_axes),
    "jax._src.sharding_impls:parse_flatten_op_sharding": (on_mixed_axes, on_automatic_axes),
    "jax._src.sharding:Sharding._to_xla_hlo_sharding": (on_mixed_axes, on_automatic_axes),
    "jax._src.compilation_cache:decompress_executable": (mending_the_compilation_cache, on_one_device),
    "jax._src.effects:remat_allowed_effects._effect_types": (interpreted_under_checkpoint, interpreted),
    "jax._src.callback:IOEffect": (interpreted_under_checkpoint, interpreted),
    "jax._src.callback:OrderedIOEffect": (interpreted_under_checkpoint, interpreted),
    "jax._src.pallas.mosaic.interpret.thread_map:_run_jaxpr": (gpu_interpreted, interpreted),
    "jax._src.lib:xla_client.make_cpu_client": (gpu_interpreted, interpreted),
    f"{GPU_CALLBACKS}:_get_shared_memory": (gpu_interpreted_on_a_mesh, gpu_interpreted),
    f"{GPU_CALLBACKS}:fail_on_exception": (gpu_interpreted_on_a_mesh, gpu_interpreted),
    f"{GPU_CALLBACKS}:cluster_finished": (gpu_interpreted_on_a_mesh, gpu_interpreted),
}


@contextlib.contextmanager
def hidden(internal):
    """Hides a name from jaxops alone, since this jax still needs it itself."""
    module, name = internal.split(":")

    def import_module(wanted):
        real = importlib.import_module(wanted)
        return Without(real, name.split(".")) if wanted == module else real

    # A context of its own is part of jit's cache key, so that every call is traced again.
    stand_in = types.SimpleNamespace(import_module=import_module)
    with mock.patch.object(jax_internals, "importlib", stand_in), TRACING(internal):
        yield


TRACING = jax.make_user_context(None)


class Without:
    """An object that lacks the attribute at the end of `path`."""

    def __init__(self, real, path):
        self.real, self.path = real, path

    def __getattr__(self, name):
        if name != self.path[0]:
            return getattr(self.real, name)
        if len(self.path) == 1:
            raise AttributeError(name)
        return Without(getattr(self.real, name), self.path[1:])


# An interpreted kernel takes a second, so the default run hides one name for each interpreter.
HIDDEN_BY_DEFAULT = {
    "jax._src.effects:remat_allowed_effects._effect_types",
    f"{GPU_CALLBACKS}:cluster_finished",
}


def case(internal):
    if INTERNALS[internal][1] not in (interpreted, gpu_interpreted):
        return internal
    later = [] if internal in HIDDEN_BY_DEFAULT else [in_the_rest]
    return pytest.param(internal, marks=[pytest.mark.kernel, *later])


@pytest.mark.parametrize("internal", list(map(case, INTERNALS)))
def test_losing_an_internal_costs_one_feature(internal):
    lost, kept = INTERNALS[internal]
    with hidden(internal):
        np.testing.assert_array_equal(on_one_device(), WANT)
        np.testing.assert_array_equal(kept(), WANT)
        if lost:
            with pytest.raises(
                jaxops.UnsupportedError, match=f"needs {internal.replace(':', '.')}, which jax"
            ):
                lost()


@pytest.mark.kernel
@pytest.mark.skipif(jax.__version_info__ < INTERPRETERS_NEED, reason="this jax has no GPU interpreter")
def test_a_gpu_kernel_is_interpreted_on_a_mesh_of_four():
    x = np.arange(4 * 64 * 128, dtype=np.float32).reshape(4, 64, 128) % 7
    mesh = make_mesh(devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), jaxops.interpret():
        got = jaxops.sum(jax.device_put(x, jax.P(("x", "y"))), 2, implementation="gpu")
        np.testing.assert_array_equal(got, np.float64(x).sum(2))


GRADIENT = """
import jax, jaxops, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
random = np.random.default_rng(0)
q, k, v = (random.normal(size=(1, *size, 64)).astype("bfloat16") for size in [(64, 3), (1024, 1), (1024, 1)])

def gradient(name):
    attend = lambda q: jaxops.range_attention(q, k, v, causal=False, implementation=name)
    return np.float64(jax.grad(lambda q: attend(q).astype("float32").sum())(q))

with jaxops.interpret():
    got, want = gradient("gpu"), gradient("reference")
assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
"""


@in_the_rest
@pytest.mark.kernel
@pytest.mark.skipif(jax.__version_info__ < INTERPRETERS_NEED, reason="this jax has no GPU interpreter")
def test_interpreted_warpgroups_do_not_wait_for_xlas_threads(subprocess_env):
    """XLA sizes its pool from these variables. With one thread it runs out on every run, with two on some."""
    env = subprocess_env | {"NPROC": "1", "PJRT_NPROC": "1", "JAX_PLATFORMS": "cpu"}
    del env["JAX_DEFAULT_MATMUL_PRECISION"]
    subprocess.run([sys.executable, "-c", GRADIENT], env=env, check=True, timeout=170)


@pytest.mark.kernel
@needs_the_kernels
@pytest.mark.parametrize("changed", ["TiledLayout", "FragmentedArray"])
def test_gpu_kernels_that_do_not_load_give_way_to_xla(changed):
    scores = jax.ShapeDtypeStruct((64, 8192), np.float32)

    def choice(implementation):
        with on(H100):
            return jaxops.explain(jaxops.top_k, scores, 64, implementation=implementation)[0]

    assert choice(None).implementation == "gpu"
    stand_in = type(changed, (), {})
    with mock.patch.dict(sys.modules), mock.patch(f"jax.experimental.mosaic.gpu.{changed}", stand_in):
        for name in [name for name in sys.modules if name.startswith("jaxops.pallas_kernels.gpu.")]:
            del sys.modules[name]
        assert choice(None).implementation == "xla"
        with pytest.raises(
            jaxops.UnsupportedError, match=f"does not load on jax .*{changed} has no parameter _"
        ):
            choice("gpu")


def test_the_table_has_every_internal():
    """And no module imports one, which would fail before any feature is asked for."""
    found = set()
    for path in pathlib.Path(jaxops.__file__).parent.glob("_[a-z]*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "jax._src" not in ast.unparse(node), path
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "_internals":
                module, *names = map(ast.literal_eval, node.args[1:])
                found |= {f"{module}:{name}" for name in names}
    assert found == set(INTERNALS)
