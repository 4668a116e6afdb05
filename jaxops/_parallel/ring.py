"""The devices among which shards of keys travel, in a call that does not gather them."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = TypeVar("Tree")
_Names = tuple[Hashable, ...]


class Travel(Protocol):
    """How a call that can do without whole keys says when it wants to."""

    @property
    def is_required(self) -> bool:
        """Whether the caller asked for it, so that a gather must not take its place unnoticed."""

    def is_wanted(self, shards: int) -> bool: ...


class Ring(NamedTuple):
    """Device `i` of the ring holds shard `i` of the keys."""

    axes: _Names = ()
    """The mesh axes that divide the keys, outermost first. With none, each device has whole keys."""
    query_axes: _Names = ()

    @classmethod
    def current(cls) -> Self:
        """That of the call that is being traced on shards."""
        return cls(*_current.value)

    def entered(self) -> contextlib.AbstractContextManager[object]:
        """Adds to `current`. A mesh with explicit and automatic axes divides a call once for each kind."""
        joined = (tuple(dict.fromkeys(outer + own)) for outer, own in zip(_current.value, self, strict=True))
        return _current(tuple(joined))

    @property
    def follows_queries(self) -> bool:
        """Whether device `i` has only queries of shard `i`."""
        return self.query_axes[: len(self.axes)] == self.axes

    @property
    def size(self) -> int:
        return math.prod(map(lax.axis_size, self.axes))

    @property
    def place(self) -> Array:
        return lax.axis_index(self.axes)

    def largest(self, x: Array) -> Array:
        return lax.pmax(x, self.axes)

    def send(self, tree: Tree, distance: int) -> Tree:
        """Gives each device what the one `distance` places before it had, going around the ring.

        The arrays may differ in their type and their last axis. They go as one, since XLA keeps only one
        transfer in flight on a GPU, and would finish the others before it starts the products.
        """
        arrays, structure = jax.tree.flatten(tree)
        if len(arrays) == 1:
            return jax.tree.unflatten(structure, [self._permute(arrays[0], distance)])
        word = jnp.dtype(f"u{min(x.dtype.itemsize for x in arrays)}")
        words = [lax.bitcast_convert_type(x, word) for x in arrays]
        rows = [x.reshape(*arrays[0].shape[:-1], -1) for x in words]
        arrived = lax.split(
            self._permute(jnp.concatenate(rows, -1), distance), [x.shape[-1] for x in rows], -1
        )
        parts = zip(arrived, words, arrays, strict=True)
        return jax.tree.unflatten(
            structure, [lax.bitcast_convert_type(x.reshape(w.shape), a.dtype) for x, w, a in parts]
        )

    def _permute(self, x: Array, distance: int) -> Array:
        # jax numbers the devices of `ppermute` in the order in which the mesh lists its axes.
        listed = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in self.axes)
        numbers = {frozenset(device): number for number, device in enumerate(_devices(listed))}
        ring = [numbers[frozenset(device)] for device in _devices(self.axes)]
        pairs = [(source, ring[(i + distance) % len(ring)]) for i, source in enumerate(ring)]
        return lax.ppermute(x, listed, pairs)


def _devices(axes: _Names) -> Sequence[tuple[tuple[Hashable, int], ...]]:
    """Each device's coordinates, with the last axis changing fastest."""
    return list(itertools.product(*([(name, i) for i in range(lax.axis_size(name))] for name in axes)))


_current = jax.make_user_context(((), ()))
