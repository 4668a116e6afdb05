"""A jax that lacks one of the private names which jaxops uses loses one feature, with a clear error."""

import ast
import contextlib
import importlib
import pathlib
import types
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import _jax_compat
from tests.conftest import running
from tests.meshes import make_mesh, place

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


def on_mesh(fn):
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        return jax.jit(fn)(*place((CACHE, UPDATE), (jax.P("x"),) * 2, mesh))


def on_explicit_axes():
    return on_mesh(update)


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


# Each private name, the feature that is lost with it, and the nearest one that is not.
INTERNALS = {
    "jax._src.checkify:error_checks": (None, under_checkify),
    "jax._src.checkify:check_p": (None, under_checkify),
    "jax._src.config:_check_vma": (in_checked_shard_map, in_unchecked_shard_map),
    "jax._src.core:ShapedArray.update_manual_axis_type": (in_checked_shard_map, in_unchecked_shard_map),
    "jax._src.core:get_axis_env": (under_sharded_vmap, on_explicit_axes),
    "jax._src.core:remove_explicit_mesh_axis_names": (under_sharded_vmap, on_explicit_axes),
    "jax._src.core:AxisEnv.explicit_mesh_axis_names": (under_sharded_vmap, on_explicit_axes),
    "jax._src.effects:remat_allowed_effects._effect_types": (interpreted_under_checkpoint, interpreted),
    "jax._src.callback:IOEffect": (interpreted_under_checkpoint, interpreted),
    "jax._src.callback:OrderedIOEffect": (interpreted_under_checkpoint, interpreted),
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
    with mock.patch.object(_jax_compat, "importlib", stand_in), TRACING(internal):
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


@pytest.mark.parametrize("internal", INTERNALS)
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


def test_the_table_has_every_internal():
    """And no module imports one, which would fail before any feature is asked for."""
    found = set()
    for path in pathlib.Path(jaxops.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "jax._src" not in ast.unparse(node), path
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "_internals":
                module, *names = map(ast.literal_eval, node.args[1:])
                found |= {f"{module}:{name}" for name in names}
    assert found == set(INTERNALS)
