"""Decides which mesh axes divide a call, from its operands' shardings, or refuses them with the fix."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxops._core.args.record import GATHERED, WHOLE
from jaxops._parallel.axes import Axes, is_cache, is_large, is_split

Names = tuple[Any, ...]
_SPLIT = {"B": "its sequences", "T": "its queries", "H": "its heads"}


class Partition(NamedTuple):
    axes: Axes
    split: dict[str, Names]
    """The mesh axes that divide each label."""

    def spec(self, labels: str, rank: int | None = None) -> jax.P:
        return jax.P(*(self.split.get(label) or None for label in labels[:rank]))

    def add_up(self, results: Sequence[Array]) -> list[Array]:
        """Sums each shard's results over the labels that they lack."""

        def total(labels: str, x: Array) -> Array:
            names = tuple(
                name for label, names in self.split.items() if label not in labels for name in names
            )
            return lax.psum(x, names) if names else x

        return list(map(total, self.axes.results, results))


class _Axis(NamedTuple):
    """One axis of one operand."""

    operand: str
    labels: str
    label: str
    size: int
    names: Names

    def __str__(self) -> str:
        axis = (WHOLE | _SPLIT).get(self.label, f"an axis of size {self.size}")
        names = self.names[0] if len(self.names) == 1 else self.names
        return f"{self.operand} has {axis} " + (f"sharded over {names!r}" if self.names else "unsharded")


def names_of(entry: Any) -> Names:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def partition(axes: Axes, operands: Sequence[Any], sizes: Mapping[Any, int], *, explicit: bool) -> Partition:
    """Each label follows the first operand that shards it, caches and keys first. No cache is ever moved.

    Other operands are sliced to match. They are gathered only if the shardings are XLA's and not `explicit`,
    if they are labelled so, or to be written into a cache.
    """
    found = [
        _Axis(name, labels, label, size, names_of(entry))
        for name, labels, x in zip(axes.names, axes.operands, operands, strict=True)
        for label, size, entry in zip(
            labels, x.shape, (*x.sharding.spec.partitions, *[None] * x.ndim), strict=False
        )
    ]
    found.sort(key=lambda axis: (not is_cache(axis.labels), not is_large(axis.labels)))
    follows_cache = axes.written is not None or not explicit

    def dividing(names: Names) -> Names:
        return tuple(name for name in names if sizes[name] > 1)

    def refuse(problem: str, fix: str) -> ValueError:
        return ValueError(f"{axes.operator} cannot run on these shards: {problem}. {fix}")

    leaders: dict[str, _Axis] = {}
    for axis in found:
        decides = axis.names or (follows_cache and is_cache(axis.labels))
        if not is_split(axis.label) or axis.label in leaders or not decides:
            continue
        count = math.prod(sizes[name] for name in axis.names)
        rival = next((x for x in leaders.values() if set(x.names) & set(axis.names)), None)
        uneven = next((x for x in found if x.label == axis.label and x.size % count), None)
        if not (rival or uneven):
            leaders[axis.label] = axis
        elif uneven and (explicit or is_cache(axis.labels)):
            times = math.lcm(uneven.size, count) // uneven.size
            fix = "Shard it over fewer devices"
            if axis.label == "H":
                fix += f", or give each key head {times} times with jnp.repeat, which changes no result"
            raise refuse(
                f"{axis}, but the {uneven.size} of {uneven.operand} do not divide by {count}", f"{fix}."
            )
        elif explicit and count > 1 and not follows_cache:
            raise refuse(f"{axis}, but {rival}", f"Shard {axis.operand} another way with jax.reshard.")

    for axis in found:
        leader = leaders.get(axis.label)
        if axis.label == GATHERED or dividing(axis.names) == dividing(leader.names if leader else ()):
            continue
        problem = f"{axis}, but {leader}" if leader else f"{axis}, and each device needs that axis whole"
        if is_cache(axis.labels):
            raise refuse(problem, _fix_for_cache(axes, axis, leader))
        if axis.names and not follows_cache:
            aim = (
                "Shard it the same way"
                if leader
                else f"Gather that axis{_alternatives(axes, ', or shard by')}"
            )
            raise refuse(problem, f"{aim}, with jax.reshard({axis.operand}, jax.P(...)).")
        if axis.names and is_large(axis.labels):
            fix = "jax.lax.with_sharding_constraint before the call says that this is meant"
            warnings.warn(f"{axes.operator} gathers its keys: {problem}. {fix}.", stacklevel=2)
    return Partition(axes, {label: axis.names for label, axis in leaders.items()})


def _alternatives(axes: Axes, lead: str) -> str:
    words = {"B": "sequence", "T": "query", "H": "head"}
    offered = [word for label, word in words.items() if any(label in labels for labels in axes.operands)]
    return f"{lead} {' or '.join(offered)}" if offered else ""


def _fix_for_cache(axes: Axes, axis: _Axis, leader: _Axis | None) -> str:
    if leader:
        return f"Shard {axis.operand} the same way when it is made, or else each call would copy it."
    if axis.label == "p":
        return "Shard it by head, or give each device its own pool and table, with jax.vmap or jax.shard_map."
    if axis.label == "b":
        return "Packed rows cannot be divided by sequence: pad them to [B, T, ...], or shard by head."
    return f"Make the cache with that axis unsharded{_alternatives(axes, ', and shard by')}."
