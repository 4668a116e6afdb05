"""One `vmap` rule for every implementation, so that none sees a mapped axis.

The mapped axis joins the sequences or the queries, and the implementation plans its blocks for all of them.
Where that would copy a cache or shared keys, or the axis has nothing to join, the calls run in a loop.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._parallel.axes import Axes, FlatFunction, is_cache, is_large


def batched(axes: Axes, fn: FlatFunction, mapped: Sequence[bool], *arrays: Array) -> list[Array]:
    """`fn` of each entry along axis 0 of the arrays that are `mapped`, stacked."""
    size = next(len(x) for x, is_mapped in zip(arrays, mapped, strict=True) if is_mapped)
    for label in axes.mapped + "BT":
        if size and _can_join(axes, label, mapped, arrays):
            return _joined(axes, fn, label, size, mapped, arrays)
    return _looped(axes, fn, size, mapped, arrays)


def _can_join(axes: Axes, label: str, mapped: Sequence[bool], arrays: Sequence[Array]) -> bool:
    def allows(labels: str, is_mapped: bool, x: Array) -> bool:
        if not is_mapped:
            return label not in labels or not is_large(labels)
        # Moving the mapped axis past others would transpose a cache.
        return label in labels and not (
            is_cache(labels) and math.prod(x.shape[1 : 1 + labels.index(label)]) > 1
        )

    return all(label in labels for labels in axes.results) and all(map(allows, axes.operands, mapped, arrays))


def _joined(
    axes: Axes, fn: FlatFunction, label: str, size: int, mapped: Sequence[bool], arrays: Sequence[Array]
) -> list[Array]:
    def length(labels: str, is_mapped: bool, x: Array) -> int | None:
        """None for an array without the axis, and for a scalar that stands for all of it."""
        return dict(zip(labels, x.shape[is_mapped:], strict=False)).get(label)

    lengths = list(map(length, axes.operands, mapped, arrays))
    each = max(n for n in lengths if n is not None)

    def join(labels: str, is_mapped: bool, x: Array, own: int | None) -> Array:
        if own is None and not is_mapped:
            return x
        x = x if is_mapped else lax.broadcast(x, (size,))
        x = jnp.broadcast_to(x[..., None], (*x.shape, each)) if own is None else x
        axis = labels.index(label)
        return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

    def split(labels: str, x: Array) -> Array:
        axis = labels.index(label)
        return jnp.moveaxis(x.reshape(*x.shape[:axis], size, each, *x.shape[axis + 1 :]), axis, 0)

    return list(map(split, axes.results, fn(*map(join, axes.operands, mapped, arrays, lengths))))


def _looped(
    axes: Axes, fn: FlatFunction, size: int, mapped: Sequence[bool], arrays: Sequence[Array]
) -> list[Array]:
    """Mapped caches become further layers of one cache, so that each call works on them in place."""
    caches = [i for i, labels in enumerate(axes.operands) if is_cache(labels)]
    # An inner `vmap` over the rows alone makes several caches of the one that is written.
    in_place = axes.written is None or axes.results == (axes.operands[axes.written],)
    stacked = (
        caches if size and in_place and all(mapped[i] and axes.operands[i][0] == "l" for i in caches) else []
    )
    whole = [lax.collapse(x, 0, 2) if i in stacked else x for i, x in enumerate(arrays)]
    sliced = {i: x for i, x in enumerate(arrays) if mapped[i] and i not in stacked}

    def step(written: dict[int, Array], entry: tuple[Array, dict[int, Array]]) -> tuple[Any, list[Array]]:
        operands = dict(enumerate(whole)) | entry[1] | written
        if stacked:
            operands[axes.names.index("layer")] += entry[0] * arrays[stacked[0]].shape[1]
        results = fn(*operands.values())
        return ({axes.written: results[0]}, []) if written else (written, results)

    carry = {i: whole[i] for i in stacked if i == axes.written}
    carry, results = lax.scan(step, carry, (jnp.arange(size, dtype=jnp.int32), sliced))
    return results or [x.reshape(arrays[i].shape) for i, x in carry.items()]
