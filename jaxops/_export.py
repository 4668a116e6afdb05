"""What `jax.export` needs: serialisable caches, a form without Python callbacks, and a refusal by name."""

import dataclasses
import functools
import inspect
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from jaxops._axes import FlatFunction
from jaxops._pool import PageLayout, Pool

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def serializable(cls: type[Result]) -> type[Result]:
    """Lets a registered dataclass be an argument or a result of an `Exported` that is serialised."""
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxops.{cls.__name__}",
        serialize_auxdata=lambda static_fields: json.dumps(static_fields, default=_to_json).encode(),
        deserialize_auxdata=lambda data: tuple(json.loads(data, object_hook=_layout_from_json)),
    )


def _to_json(value: Any) -> Any:
    if isinstance(value, PageLayout):
        return dataclasses.asdict(value) | {"dtype": value.dtype.name}
    return int(value)  # A size that was given as a NumPy integer.


def _layout_from_json(fields: dict[str, Any]) -> PageLayout:
    return PageLayout(**fields | {"dtype": jnp.dtype(fields["dtype"])})


serializable(Pool)


def refuses_symbolic_sizes(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Names the argument whose symbolic size made `fn` fail, which jax's own error does not.

    Blocks and chunks are planned from the sizes in Python. A size that no plan depends on may be symbolic.
    """

    @functools.wraps(fn)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return fn(*args, **kwargs)
        except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
            if not _has_symbolic_size((args, list(kwargs.values()))):
                raise
            given = inspect.signature(fn).bind(*args, **kwargs).arguments
            names = ", ".join(name for name, value in given.items() if _has_symbolic_size(value))
            raise ValueError(
                f"{fn.__name__} cannot take the symbolic sizes in {names}, since it plans its work from "
                "them; export it once for each shape"
            ) from error

    return wrapped


def _has_symbolic_size(tree: Any) -> bool:
    sizes = (size for x in jax.tree.leaves(tree) for size in (x.shape if isinstance(x, Array) else (x,)))
    return any(map(jax.export.is_symbolic_dim, sizes))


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
