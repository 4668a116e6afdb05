"""The indexer in a step that is a tree of draft tokens.

A query selects from all the step's rows, and takes one more key for each of them. Whichever rows the tree
then hides, its best keys are among those that are left.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.top_k import Selection
from jaxops._ops.attention.tree import Branches
from jaxops._ops.indexer.forward import ForwardPlan
from jaxops._ops.indexer.kept import Found, Request
from jaxops.reference.top_k import top_k


def with_spares(request: Request, tree_mask: Array | None) -> Request:
    """What the implementation is asked for. Each end that is kept has spares too."""
    if tree_mask is None:
        return request
    spares = tree_mask.shape[1]
    first, last = (x and x + spares for x in (request.keep_first, request.keep_last))
    count = request.selection.k + spares + first + last - request.kept
    selection = Selection(count, request.selection.sorted and not request.kept)
    return request._replace(selection=selection, keep_first=first, keep_last=last)


def best_on_branches(
    plan: ForwardPlan, request: Request, branches: Branches, candidates: Array | None, found: Found
) -> Found:
    """Takes the results of `with_spares(request)`."""
    rows = branches.labels
    labels = dict(q=rows, indices=rows, candidates=rows)
    best = plan.as_reference.per_shard(functools.partial(_best, request), (rows, rows), **labels)
    scores, indices = best(found[0], branches.keep(plan, found[1]), candidates)
    return scores, indices


def _best(request: Request, scores: Array, indices: Array, candidates: Array | None) -> Found:
    """Equal scores are listed by rising index, sorted or not, so a tie between slots falls as one of keys."""
    is_eligible = indices >= 0
    if request.kept:
        place = jnp.cumsum(is_eligible, -1, dtype=jnp.int32)
        is_kept = (place <= request.keep_first) | (place > place[..., -1:] - request.keep_last)
        competes = is_eligible & ~is_kept
        if candidates is not None:  # A spare at either end need not be one.
            competes &= ((indices // request.block_size)[..., None] == candidates[..., None, :]).any(-1)
        _, winners = top_k(scores, request.selection.k - request.kept, False, visible=competes)
        winners = jnp.where(winners >= 0, winners, indices.shape[-1])
        is_eligible &= jnp.put_along_axis(is_kept, winners, True, -1, inplace=False, mode="drop")
    scores, slots = top_k(scores, *request.selection, visible=is_eligible)
    return scores, jnp.where(slots >= 0, jnp.take_along_axis(indices, slots, -1), -1)
