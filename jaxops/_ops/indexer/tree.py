"""The indexer in a step that is a tree of draft tokens.

A query selects from all the step's rows, and takes one more key for each of them. Whichever rows the tree
then hides, its best keys are among those that are left.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.top_k import Selection
from jaxops._ops.attention.tree import Branches
from jaxops._ops.indexer.lightning import ForwardPlan
from jaxops.reference.top_k import top_k


def with_spares(selection: Selection, tree_mask: Array | None) -> Selection:
    """What the implementation is asked for."""
    return selection if tree_mask is None else selection._replace(k=selection.k + tree_mask.shape[1])


def best_on_branches(
    plan: ForwardPlan, selection: Selection, branches: Branches, scores: Array, indices: Array
) -> tuple[Array, Array]:
    """Takes the results of `with_spares(selection)`."""
    rows = branches.labels
    best = plan.as_reference.per_shard(
        functools.partial(_best, selection), (rows, rows), q=rows, indices=rows
    )
    scores, indices = best(scores, branches.keep(plan, indices))
    return scores, indices


def _best(selection: Selection, scores: Array, indices: Array) -> tuple[Array, Array]:
    """Equal scores are listed by rising index, sorted or not, so a tie between slots falls as one of keys."""
    scores, slots = top_k(scores, selection.k, selection.sorted, visible=indices >= 0)
    return scores, jnp.where(slots >= 0, jnp.take_along_axis(indices, slots, -1), -1)
