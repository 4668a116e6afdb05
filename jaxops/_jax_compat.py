"""What depends on jax's version or on its private modules, for the code that no back end owns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import checkify as checkify_internals
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import batching, mlir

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
checkify_internals.error_checks[_checked_p] = _report
