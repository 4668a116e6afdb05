"""Trees of draft tokens: checks `tree_mask`, and puts it in the form that the implementations take.

A step's rows are stored one after another, whatever the tree. For a window, a row stands where it would if
only its own branch had been stored: at the step's start plus its depth.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.jax_internals import checked
from jaxops._dispatch import checks
from jaxops._dispatch.operator import Args, Result
from jaxops._dispatch.plan import Plan
from jaxops._ops.masks import Masks, Rows


def as_tree_mask(tree_mask: object, q: Array, sequences: int, masks: Masks) -> Array | None:
    """None, or bool `[B, T, T]`. Beside packed queries, `T` is the most that a sequence may have."""
    if tree_mask is None:
        return None
    mask = checks.as_given("tree_mask", tree_mask)
    if mask.dtype != bool:
        raise TypeError(f"tree_mask is {mask.dtype}; expected bool, True where a query sees a row")
    if q.ndim == 4:
        fits = mask.shape == (sequences, q.shape[1], q.shape[1])
        expected = f"here {[sequences, q.shape[1], q.shape[1]]}"
    else:
        fits = mask.ndim == 3 and len(mask) == sequences and mask.shape[1] == mask.shape[2] > 0
        expected = f"here [{sequences}, T, T], where no sequence has more than T queries"
    if not fits:
        raise ValueError(f"tree_mask has shape {mask.shape}; expected [B, T, T], {expected}")
    if not masks.causal:
        raise ValueError(
            "tree_mask was given with causal=False; the tree says what a query sees, so drop one"
        )
    if masks.q_positions is not None or masks.compression > 1:
        raise ValueError(
            "tree_mask was given with q_positions or compression; a tree's queries are the last keys, one "
            "token each, and stand at their depths. Limit compressed keys with q_positions alone"
        )
    return mask


def check_fits(q_lengths: Array, tree_mask: Array) -> Array:
    """Returns the counts of packed queries, and reports those that the mask has no room for."""
    most = tree_mask.shape[1]
    message = f"q_offsets gives a sequence more than the {most} queries of tree_mask"
    return checked(q_lengths, q_lengths <= most, message)


class Branches(NamedTuple):
    """What a tree shows each query, for the operators that list keys. The queries are `[B, T]` or `[tokens]`.

    The sparse path needs no tree in its kernels: a row that a query does not see leaves that query's list.
    """

    step_start: Array
    """The position of the step's first row, or 0 for a query that is padding."""
    sees: Array
    """bool `[..., T]`, for each row of the step."""

    @classmethod
    def of(cls, tree_mask: Array, rows: Rows) -> Self:
        """`tree_mask` is from `within_window`."""
        step_start = jnp.where(rows.is_live, rows.step_start, 0)
        return cls(step_start, rows.own(tree_mask) & rows.is_live[..., None])

    @property
    def labels(self) -> str:
        """Those of the queries' axes."""
        return "BT" if self.step_start.ndim == 2 else "t"

    def keep(self, plan: Plan[Args, Result], positions: Array) -> Array:
        """The queries' lists, `[..., K]` or `[..., G, K]`, with -1 for each position that is hidden."""
        queries = self.labels
        lists = queries + "H" * (positions.ndim - len(queries) - 1)
        keep = plan.as_reference.per_shard(
            _keep, lists, lengths=queries, tree_mask=queries + "*", indices=lists
        )
        return keep(self.step_start, self.sees, positions)


def _keep(step_start: Array, sees: Array, positions: Array) -> Array:
    size = sees.shape[-1]
    row = positions - lax.expand_dims(step_start, range(step_start.ndim, positions.ndim))
    sees = lax.expand_dims(sees, range(step_start.ndim, positions.ndim - 1))
    is_on_branch = jnp.take_along_axis(sees, jnp.clip(row, 0, size - 1), -1) & (row < size)
    return jnp.where((row < 0) | is_on_branch, positions, -1)


def depths_of(tree_mask: Array, q_lengths: Array) -> Array:
    """`[B, T]`: how many of the step's other rows each row sees."""
    row = jnp.arange(tree_mask.shape[1], dtype=jnp.int32)
    is_other = (row[:, None] != row[None])[None] & (row[None, None] < q_lengths[:, None, None])
    return (tree_mask & is_other).sum(2, dtype=jnp.int32)


def within_window(tree_mask: Array, q_lengths: Array, window: int | None) -> tuple[Array, Array | None]:
    """The mask without the padding and what the window hides, and with a window, the rows' depths."""
    row = jnp.arange(tree_mask.shape[1], dtype=jnp.int32)
    live = row[None] < q_lengths[:, None]
    tree_mask = tree_mask & live[:, :, None] & live[:, None, :]
    if window is None:
        return tree_mask, None
    depths = depths_of(tree_mask, q_lengths)
    return tree_mask & (depths[:, None, :] > depths[:, :, None] - window), depths
