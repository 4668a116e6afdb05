"""Lets a call take a portable form in an exported program, which can hold no callback and no handler."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from jaxops._parallel.axes import FlatFunction

Args = TypeVar("Args")
Result = TypeVar("Result")


def unless_exported(
    usual: FlatFunction, portable: FlatFunction, arrays: Sequence[Array], warning: str | None
) -> list[Array]:
    """`usual(*arrays)`, but `portable(*arrays)` in an exported program, with the `warning` if there is one.

    So too on a mesh that mixes automatic axes with others and was not set. One trace can be both compiled
    and exported, so the choice is made when it is lowered.
    """
    jaxprs = {"usual": jax.make_jaxpr(usual)(*arrays), "portable": jax.make_jaxpr(portable)(*arrays)}
    return _unless_exported_p.bind(*arrays, **jaxprs, warning=warning, platform=None)


def unless_moved(
    native: Callable[[Args], Result], portable: Callable[[Args], Result], args: Args, platform: str | None
) -> Result:
    """`native(args)`, but `portable(args)` in a program that is exported, or lowered for another `platform`.

    Inside `jit` an array has no device, so a call that was traced for the CPU may yet run elsewhere.
    """
    usual, shapes = jax.make_jaxpr(native, return_shape=True)(args)
    jaxprs = {"usual": usual, "portable": jax.make_jaxpr(portable)(args)}
    results = _unless_exported_p.bind(*jax.tree.leaves(args), **jaxprs, warning=None, platform=platform)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lacks_devices(axis_context: Any) -> bool:
    """Under manual axes, jax divides a call along automatic ones only if `jax.set_mesh` gave the devices."""
    mesh = getattr(axis_context, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return False
    return any(size > 1 for name, size in mesh.shape.items() if name not in axis_context.manual_axes)


def _lower(
    ctx: Any, *operands: Any, usual: Any, portable: Any, warning: str | None, platform: str | None
) -> Any:
    # A jax that does not say so gets the usual form, and its `export` then names the call that it refuses.
    is_exported = getattr(getattr(ctx.module_context, "lowering_parameters", None), "for_export", False)
    is_exported = is_exported or _lacks_devices(ctx.module_context.axis_context)
    if is_exported and warning:
        warnings.warn(warning, stacklevel=2)
    is_elsewhere = platform is not None and set(ctx.platforms or ctx.module_context.platforms) != {platform}
    return mlir.lower_fun(core.jaxpr_as_fun(portable if is_exported or is_elsewhere else usual))(
        ctx, *operands
    )


_unless_exported_p = core.Primitive("jaxops_unless_exported")
_unless_exported_p.multiple_results = True
# `lower_fun` expands the high-level primitives in either form, so jax need not expand this one beforehand.
_unless_exported_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_unless_exported_p.def_impl(lambda *arrays, usual, **_: core.jaxpr_as_fun(usual)(*arrays))
_unless_exported_p.def_abstract_eval(lambda *_, usual, **__: usual.out_avals)
mlir.register_lowering(_unless_exported_p, _lower)
