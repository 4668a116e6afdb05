"""Which of a step's rows belong to which sequence, and where they stand in it.

The rows have a *shape* of `(B, T)` if they are padded, or `(tokens,)` if they are packed.
"""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._caches.requirements import Requirements, jit_with_requirements
from jaxops._caches.step import Step
from jaxops._core.ragged import find_runs
from jaxops._dispatch import checks
from jaxops._ops.attention.tree import depths_of
from jaxops._parallel.sharding import gathered, mesh_of, sharded_like

Result = TypeVar("Result")
Shape = tuple[int, ...]
Runs = tuple[Array, None] | tuple[None, Array]
"""Tells an operator whose rows are whose: the counts of padded rows, or the offsets of packed ones."""


def shape_of(step: Step, name: str, rows: ArrayLike) -> Shape:
    shape = checks.as_array(name, rows).shape
    if len(shape) != 3 and (len(shape) != 4 or shape[0] != step.sequences):
        expected = f"[{step.sequences}, T, heads, D], or packed [tokens, heads, D]"
        raise ValueError(f"{name} has shape {shape}; expected {expected}")
    return shape[:-2]


def runs(step: Step, shape: Shape, granted: Array) -> Runs:
    return (granted, None) if len(shape) == 2 else (None, jnp.minimum(_offsets(step, shape[0]), shape[0]))


def positions(step: Step, shape: Shape, tree_mask: ArrayLike | None) -> Array:
    if not isinstance(shape, tuple) or not shape or shape[:-1] not in ((), (step.sequences,)):
        raise ValueError(f"shape is {shape!r}; expected ({step.sequences}, T), or (tokens,) for packed rows")
    rows = checks.as_static_int("shape", shape[-1], 0)
    depths = None if tree_mask is None else _depths(step, tree_mask, shape)
    first, counts = step.first, step.pending
    if len(shape) == 2:
        index = jnp.arange(rows, dtype=jnp.int32)[None]
        return jnp.where(index < counts[:, None], first[:, None] + (index if depths is None else depths), -1)
    if depths is not None:
        counts = jnp.where(find_unserved(step, True, shapes=(("tree_mask", depths.shape),)), 0, counts)
    first, counts, depths = gathered((first, counts, depths))
    sequence, index, live = find_runs(_offsets(step, rows)[:-1], counts, rows)
    return jnp.where(live, first[sequence] + (index if depths is None else depths[sequence, index]), -1)


def owners(step: Step, rows: int) -> Array:
    """`[rows]`: the sequence of each packed row, or -1 where `positions` has that."""
    sequence, _, live = find_runs(_offsets(step, rows)[:-1], gathered(step.pending), rows)
    return jnp.where(live, sequence, -1)


@jit_with_requirements
def find_unserved(
    requirements: Requirements, step: Step, layer_exists: Array, *, shapes: tuple[tuple[str, Shape], ...]
) -> Array:
    """`[B]`: this step's sequences that lack a row in one of the named arrays; all, for a wrong layer."""
    ok = layer_exists  # The operators report a wrong layer to `checkify`.
    for name, shape in shapes:
        room = shape[-1]
        needed = step.pending if len(shape) == 2 else sharded_like(_offsets(step, room)[1:], step.pending)
        message = f"{name} has room for {room} rows, but extend announced more"
        ok &= requirements.require((step.pending == 0) | (needed <= room), message, counts=step.requested)
    return (step.pending > 0) & ~ok


def find_unserved_queries(
    step: Step, layer_exists: Array, shape: Shape, tree_mask: ArrayLike | None
) -> Array:
    shapes = {"q": shape}
    tree_shape = () if tree_mask is None else checks.as_given("tree_mask", tree_mask).shape
    if len(tree_shape) == 3 and len(shape) == 1:  # Beside padded rows, its T is theirs.
        shapes["tree_mask"] = tree_shape[:2]
    return find_unserved(step, layer_exists, shapes=(*shapes.items(),))


@functools.partial(jax.jit, static_argnames="shape")
def mark_failed(step: Step, unserved: Array, shape: Shape, result: Result, marks: object) -> Result:
    """Overwrites the rows of the failed and the `unserved`. `marks` has a number for each array, or one."""
    with mesh_of((step, result)):
        rows = step.failed | unserved
        if len(shape) == 1:
            offsets = _offsets(step, shape[0])
            sequence, _, is_owned = find_runs(offsets[:-1], jnp.diff(offsets), shape[0])
            rows = is_owned & gathered(rows)[sequence]

        def mark(number: Array, x: Array) -> Array:
            return jnp.where(lax.expand_dims(rows, range(1, x.ndim)), jnp.asarray(number, x.dtype), x)

        return jax.tree.map(mark, jax.tree.broadcast(marks, result), result)


def _depths(step: Step, tree_mask: ArrayLike, shape: Shape) -> Array:
    mask = checks.as_array("tree_mask", tree_mask)
    size = shape[-1] if len(shape) == 2 or not mask.ndim else mask.shape[-1]
    if mask.dtype != bool or mask.shape != (step.sequences, size, size):
        expected = f"bool [B, T, T], here [{step.sequences}, {size}, {size}]"
        raise ValueError(f"tree_mask is {mask.dtype}{list(mask.shape)}; expected {expected}")
    return depths_of(mask, step.granted)


def _offsets(step: Step, tokens: int) -> Array:
    """`[B + 1]`: where each sequence's packed rows start, and their end, exact as far as `tokens`."""
    # A count that was refused may be of any size, and their sum must not wrap around.
    return jnp.pad(jnp.cumsum(jnp.minimum(gathered(step.requested), tokens + 1)), (1, 0))
