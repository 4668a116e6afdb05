"""Failed sequences: what a bad value does under `jit`, where it cannot raise.

Wherever the eager call raises, the sequences that the call would have changed *fail*. A failed sequence is
empty and takes no tokens, and its rows of a result are marked, until it is freed or replaced. The other
sequences go on.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._caches.requirements import Requirements
from jaxops._caches.state import Cache
from jaxops._parallel.sharding import mesh_of

Result = TypeVar("Result")


def fail(cache: Cache, selected: Array) -> Cache:
    """Marks and empties the `selected` sequences. The next change of a page table gives their pages back."""
    with mesh_of((cache.lengths, selected)):
        lengths = jnp.where(selected, 0, cache.lengths)
        return dataclasses.replace(cache, lengths=lengths, failed=cache.failed | selected)


def check_indices(requirements: Requirements, name: str, indices: Array, count: int) -> tuple[Array, Array]:
    """`indices` with -1, which stands for none, for each that is out of range; and which those are."""
    message = f"{name} is outside [0, {count}) and is not -1"
    ok = requirements.require((indices >= -1) & (indices < count), message, **{name: indices})
    return jnp.where(ok, indices, -1), ~ok


@jax.jit
def mark_rows(result: Result, rows: Array, marks: Any) -> Result:
    """Overwrites `rows`, a mask of the leading axes, in each array of `result`.

    `marks` has a number for each array, or one for all.
    """

    def mark_array(mark: Array, x: Array) -> Array:
        return jnp.where(lax.expand_dims(rows, range(rows.ndim, x.ndim)), jnp.asarray(mark, x.dtype), x)

    with mesh_of((result, rows)):
        return jax.tree.map(mark_array, jax.tree.broadcast(marks, result), result)
