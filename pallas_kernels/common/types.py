"""Types that the kernels of both back ends use."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

Shaped = Array | jax.ShapeDtypeStruct
"""An array, or only its shape and type. `support` is given the latter, and chooses the same tiles from it."""


class Ref(Protocol):
    """Memory as a kernel sees it: an operand, a result, a buffer, or a view of one.

    Pallas has several classes for these, with no common base. An `Array` fits too, so one record can hold a
    kernel's operands before the launch and their refs inside it. `x[...]` gives the values of either.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> jnp.dtype: ...
    @property
    def at(self) -> Any:
        """`at[index]` is a view, and so a `Ref` again."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: object, /) -> Array: ...
    def __setitem__(self, index: object, value: object, /) -> None: ...
    def reshape(self, *shape: int) -> "Ref": ...
    def transpose(self, axes: tuple[int, ...], /) -> "Ref": ...
