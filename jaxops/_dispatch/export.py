"""What `jax.export` needs: serialisable caches, and a refusal of symbolic sizes by name."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaled_rows import ScaledLayout

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def serializable(cls: type[Result]) -> type[Result]:
    """Lets a registered dataclass be an argument or a result of an `Exported` that is serialised."""
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxops.{cls.__name__}",
        serialize_auxdata=lambda static_fields: json.dumps(static_fields, default=_to_json).encode(),
        deserialize_auxdata=lambda data: _as_tuples(json.loads(data, object_hook=_layout_from_json)),
    )


def _to_json(value: Any) -> Any:
    if isinstance(value, PageLayout):
        return dataclasses.asdict(value) | {"dtype": value.dtype.name}
    return int(value)  # A size that was given as a NumPy integer.


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _layout_from_json(fields: dict[str, Any]) -> PageLayout:
    layout = ScaledLayout if "scale_block" in fields else PageLayout
    return layout(**fields | {"dtype": jnp.dtype(fields["dtype"])})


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
