"""Decides which mesh axes divide a call, from its operands' shardings, or refuses them with the fix."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxops._core.args.record import GATHERED, JOINT, POSITIONS, WHOLE
from jaxops._parallel.axes import Axes, FlatFunction, has_slots, holds_keys, is_cache, is_large, is_split
from jaxops._parallel.joint import joining
from jaxops._parallel.ring import Ring

Names = tuple[Any, ...]
_SPLIT = {"B": "its sequences", "T": "its queries", "H": "its heads"}


class Partition(NamedTuple):
    axes: Axes
    split: dict[str, Names]
    """The mesh axes that divide each label."""
    positions: tuple[Names, ...]
    """The mesh axes over which each operand, if it holds keys, comes sharded by position."""
    gathered: tuple[Names, ...]
    """The same if `run` gathers the keys. They are empty if the operands' specs leave that to XLA.

    All the calls that take one array of keys, forward and backward, should share one copy. XLA merges equal
    gathers that are written out in a `shard_map`. Along automatic axes it merges only its own.
    """
    ring: Ring = Ring()
    """If this has axes, all keys and their gradients stay sharded over them, and `positions` is empty."""
    slots: Names = ()
    """The mesh axes that divide the slots of each page. They are in no entry of `split`."""

    def gathered_by_xla(self) -> "Partition":
        return self._replace(gathered=((),) * len(self.gathered))

    def scattered_by_xla(self) -> "Partition":
        """The keys' gradients are summed whole, and whoever asks for them in shards gets slices."""
        return self._replace(positions=((),) * len(self.positions))

    def operand_specs(self, operands: Sequence[Any]) -> list[jax.P]:
        labels = (labels[: x.ndim] for labels, x in zip(self.axes.operands, operands, strict=True))
        return list(map(self._spec, labels, self.gathered))

    def result_specs(self) -> list[jax.P]:
        return [self._spec(labels, self._scattered(index)) for index, labels in enumerate(self.axes.results)]

    def specs_for_caller(self, first: Any) -> list[jax.P]:
        """`result_specs`, but sharded as the `first` operand was before it was gathered along `slots`."""
        given = zip(self.axes.operands[0], map(names_of, first.sharding.spec.partitions), strict=False)
        split = {label: names for label, names in given if is_split(label) and set(names) & set(self.slots)}
        return self._replace(split=self.split | split).result_specs()

    def run(self, fn: FlatFunction, *shards: Array) -> list[Array]:
        """`fn` of one device's shards and whole keys. Each result is summed over the labels that it lacks."""
        whole = [
            lax.all_gather(x, names, axis=labels.index(POSITIONS), tiled=True) if names else x
            for x, labels, names in zip(shards, self.axes.operands, self.gathered, strict=True)
        ]
        joint = {label: self.split.get(label, ()) for label in JOINT} | {POSITIONS: self.slots}
        with joining(joint), self.ring.entered():
            return [self._add_up(index, x) for index, x in enumerate(fn(*whole))]

    def _spec(self, labels: str, positions: Names) -> jax.P:
        split = self.split | {POSITIONS: self.slots if has_slots(labels) else positions or self.ring.axes}
        return jax.P(*(split.get(label) or None for label in labels))

    def _add_up(self, index: int, x: Array) -> Array:
        if scattered := self._scattered(index):
            axis = self.axes.results[index].index(POSITIONS)
            x = lax.psum_scatter(x, scattered, scatter_dimension=axis, tiled=True)
        others = tuple(name for name in self._summed(index) if name not in scattered)
        return lax.psum(x, others) if others else x

    def _summed(self, index: int) -> Names:
        lacked = (label for label in self.split if label not in (*self.axes.results[index], *JOINT))
        return tuple(name for label in lacked for name in self.split[label] if name not in self.ring.axes)

    def _scattered(self, index: int) -> Names:
        """The axes over which a gradient of keys is reduce-scattered. Along any later ones it is sliced."""
        model = self.axes.models[index]
        names = () if model is None else self.positions[model]
        return tuple(itertools.takewhile(self._summed(index).__contains__, names))


class _Axis(NamedTuple):
    """One axis of one operand."""

    operand: str
    labels: str
    label: str
    size: int
    names: Names

    @property
    def is_key_positions(self) -> bool:
        return self.label == POSITIONS and holds_keys(self.labels)

    @property
    def is_slots(self) -> bool:
        return self.label == POSITIONS and has_slots(self.labels)

    @property
    def may_be_gathered(self) -> bool:
        return self.label in (GATHERED, *JOINT) or self.is_key_positions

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
    if their labels allow it, to be written into a cache, or along the axes that divide its slots.
    """
    found = [
        _Axis(name, labels, label, size, names_of(entry))
        for name, labels, x in zip(axes.names, axes.operands, operands, strict=True)
        for label, size, entry in zip(
            labels, x.shape, (*x.sharding.spec.partitions, *[None] * x.ndim), strict=False
        )
    ]
    found.sort(key=lambda axis: (not is_cache(axis.labels), not is_large(axis.labels)))
    found.sort(key=lambda axis: axis.label in JOINT)  # These take only the mesh axes that are left.
    follows_cache = axes.written is not None or not explicit

    def dividing(names: Names) -> Names:
        return tuple(name for name in names if sizes[name] > 1)

    def is_even(axis: _Axis) -> bool:
        return axis.size % math.prod(sizes[name] for name in axis.names) == 0

    def refuse(problem: str, fix: str) -> ValueError:
        return ValueError(f"{axes.operator} cannot run on these shards: {problem}. {fix}")

    # Every device that holds some of a sequence's tokens needs all of its queries.
    sharing = next((x for x in found if x.is_slots and dividing(x.names) and is_even(x)), None)
    slots = dividing(sharing.names) if sharing else ()
    found = [
        x if is_cache(x.labels) else x._replace(names=tuple(name for name in x.names if name not in slots))
        for x in found
    ]

    leaders: dict[str, _Axis] = {}
    for axis in found:
        decides = axis.names or (follows_cache and is_cache(axis.labels))
        if not is_split(axis.label) or axis.label in leaders or not decides:
            continue
        count = math.prod(sizes[name] for name in axis.names)
        independent = (x for x in leaders.values() if x.label not in JOINT)
        rival = next((x for x in independent if set(x.names) & set(axis.names)), None)
        uneven = next((x for x in found if x.label == axis.label and x.size % count), None)
        if not (rival or uneven):
            leaders[axis.label] = axis
        elif axis.may_be_gathered:
            continue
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
        leader = sharing if axis.is_slots else leaders.get(axis.label)
        if axis.may_be_gathered or dividing(axis.names) == dividing(leader.names if leader else ()):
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

    split = {label: axis.names for label, axis in leaders.items()}

    def stays_sharded(axis: _Axis) -> bool:
        """Keys are resharded if another of their axes needs these devices, or XLA's shards are uneven."""
        is_taken = any(name in axis.names for label in axis.labels for name in split.get(label, ()))
        return not is_taken and is_even(axis)

    sharded = {x.operand: x.names for x in found if x.is_key_positions and stays_sharded(x)}
    positions = tuple(sharded.get(name, ()) for name in axes.names)
    if axes.travel is None:
        return Partition(axes, split, positions, gathered=positions, slots=slots)

    by_query = dividing(split.get("T", ()))
    ring = by_query if by_query in map(dividing, sharded.values()) else ()
    if ring and axes.travel.is_wanted(math.prod(sizes[name] for name in ring)):
        whole = ((),) * len(positions)
        return Partition(axes, split, whole, gathered=whole, ring=Ring(ring, by_query))
    stray = next((x for x in found if x.is_key_positions and dividing(x.names)), None)
    if stray and axes.travel.is_required:
        queries = next(x for x in found if x.label == "T")
        problem = f"exchange is 'ring', and {stray}, but {leaders.get('T', queries)}"
        fix = "Shard the queries and the keys evenly over the same axes"
        if explicit:
            raise refuse(problem, f"{fix}, with jax.reshard.")
        warnings.warn(f"{axes.operator} gathers its keys: {problem}. {fix}.", stacklevel=2)
    return Partition(axes, split, positions, gathered=positions, ring=Ring((), by_query))


def _alternatives(axes: Axes, lead: str) -> str:
    words = {"B": "sequence", "T": "query", "H": "head"}
    offered = [word for label, word in words.items() if any(label in labels for labels in axes.operands)]
    return f"{lead} {' or '.join(offered)}" if offered else ""


def _fix_for_cache(axes: Axes, axis: _Axis, leader: _Axis | None) -> str:
    if leader:
        return f"Shard {axis.operand} the same way when it is made, or else each call would copy it."
    if axis.label == "p":
        ways = "by head, or by position within each page" if has_slots(axis.labels) else "by head"
        return f"Shard it {ways}, or give each device its own pool and table, with jax.vmap or jax.shard_map."
    if axis.label == "b":
        return "Packed rows cannot be divided by sequence: pad them to [B, T, ...], or shard by head."
    return f"Make the cache with that axis unsharded{_alternatives(axes, ', and shard by')}."
