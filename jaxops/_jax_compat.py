"""What depends on jax's version or on its private modules, for the code that no back end owns."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import callback, config, effects
from jax._src import checkify as checkify_internals
from jax._src import core as core_internals
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import ad, batching, mlir

KERNELS_NEED = (0, 11, 2)
INTERPRETERS_NEED = (0, 12, 1)
# Before this, XLA's CPU back end converts a whole bfloat16 buffer to update one row of it.
CPU_UPDATES_BFLOAT16_IN_PLACE = jax.__version_info__ >= (0, 11, 2)
# Before this, it fails at run time on some shapes of a bfloat16 product with a float32 result.
CPU_MULTIPLIES_BFLOAT16 = jax.__version_info__ >= (0, 12)

_checked_p = core.Primitive("jaxops_checked")


def checked(indices: Array, ok: Array, message: str) -> Array:
    """Returns `indices`. Under `checkify` it also reports `message` unless all of `ok` is true.

    `checkify.debug_check` means the same, but it has an effect, and any effect takes the caller's whole
    jitted function off jax's fast dispatch path, which adds 0.1 ms or more to each call.
    """
    return _checked_p.bind(indices, ok, message=message)


def _report(*args: Any, message: str) -> tuple[Any, Array]:
    *state, indices, ok = args  # How much state comes first depends on jax's version.
    failure, _ = checkify.checkify(lambda: checkify.check(jnp.all(ok), message))()
    leaves, tree = jax.tree.flatten(failure)
    merge = checkify_internals.error_checks[checkify_internals.check_p]
    return merge(*state, *leaves, err_tree=tree, debug=True)[0], indices


_checked_p.def_impl(lambda indices, ok, message: indices)
_checked_p.def_abstract_eval(lambda indices, ok, message: indices)
mlir.register_lowering(_checked_p, lambda ctx, indices, ok, message: [indices])
batching.fancy_primitive_batchers[_checked_p] = lambda _, args, axes, message: (
    _checked_p.bind(*args, message=message),
    axes[0],
)
ad.primitive_jvps[_checked_p] = lambda primals, tangents, message: (
    _checked_p.bind(*primals, message=message),
    tangents[0],
)
checkify_internals.error_checks[_checked_p] = _report

_invariant_p = core.Primitive("jaxops_invariant")
_invariant_p.def_impl(lambda x: x)
_invariant_p.def_abstract_eval(lambda x: x.update_manual_axis_type(jax.sharding.ManualAxisType()))
mlir.register_lowering(_invariant_p, lambda ctx, x: [x])


@contextlib.contextmanager
def without_variance(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """Suspends `shard_map`'s checks, and gives `arrays` without the types that say where they vary.

    Otherwise each loop's carry and each kernel's result would have to declare them, and an in-place GPU
    kernel could not run at all. The caller marks the results as varying again.
    """
    plain = [_invariant_p.bind(x) if jax.typeof(x).mat.varying else x for x in arrays]
    with config._check_vma(False):
        yield plain


def mapped_mesh_axes_released() -> contextlib.AbstractContextManager[None]:
    """Lets `shard_map` take the mesh axes that an enclosing `vmap` maps over."""
    return core_internals.remove_explicit_mesh_axis_names(
        tuple(core_internals.get_axis_env().explicit_mesh_axis_names)
    )


@contextlib.contextmanager
def callbacks_rematerialised() -> Iterator[None]:
    """Lets `jax.checkpoint` run an interpreted kernel, which is made of callbacks, a second time."""
    allowed = effects.remat_allowed_effects._effect_types
    added = {callback.IOEffect, callback.OrderedIOEffect} - allowed
    allowed |= added
    try:
        yield
    finally:
        allowed -= added
