"""Lets a sharded call take a form without Python callbacks in an exported program."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from jaxops._parallel.axes import FlatFunction


def unless_exported(
    usual: FlatFunction, portable: FlatFunction, arrays: Sequence[Array], warning: str | None
) -> list[Array]:
    """`usual(*arrays)`, but `portable(*arrays)` in an exported program, with the `warning` if there is one.

    One trace can be both compiled and exported, so the choice is made when it is lowered.
    """
    jaxprs = {"usual": jax.make_jaxpr(usual)(*arrays), "portable": jax.make_jaxpr(portable)(*arrays)}
    return _unless_exported_p.bind(*arrays, **jaxprs, warning=warning)


def _lower(ctx: Any, *operands: Any, usual: Any, portable: Any, warning: str | None) -> Any:
    # A jax that does not say so gets the usual form, and its `export` then names the call that it refuses.
    is_exported = getattr(getattr(ctx.module_context, "lowering_parameters", None), "for_export", False)
    if is_exported and warning:
        warnings.warn(warning, stacklevel=2)
    return mlir.lower_fun(core.jaxpr_as_fun(portable if is_exported else usual))(ctx, *operands)


_unless_exported_p = core.Primitive("jaxops_unless_exported")
_unless_exported_p.multiple_results = True
# `lower_fun` expands the high-level primitives in either form, so jax need not expand this one beforehand.
_unless_exported_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_unless_exported_p.def_impl(lambda *arrays, usual, **_: core.jaxpr_as_fun(usual)(*arrays))
_unless_exported_p.def_abstract_eval(lambda *_, usual, **__: usual.out_avals)
mlir.register_lowering(_unless_exported_p, _lower)
