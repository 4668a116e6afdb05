"""Finds a layer's store and its window.

Layers lie in several stores, and a window is static. A traced layer may therefore take any of several
routes. Each is called, with no rows for those that are not meant, which then cost next to nothing. A
`lax.cond` would copy the pools.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._caches.groups import Group, Store
from jaxops._caches.requirements import require
from jaxops._caches.state import State
from jaxops._core.jax_internals import checked
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete

Result = TypeVar("Result")


class Route(NamedTuple):
    group: Group
    store: Store
    window: int | None
    layer: ArrayLike
    """The layer's place in the store."""
    is_meant: Array | None = None
    """Whether the layer takes this route, or None if that is known."""

    def only(self, counts: Array) -> Array:
        """`counts` if the layer takes this route, and otherwise zeros."""
        return counts if self.is_meant is None else jnp.where(self.is_meant, counts, 0)


class Routes(NamedTuple):
    each: list[Route]
    layer: Array
    """The model's number of the layer."""
    exists: Array
    """Whether the layer takes one of them. An eager call raises if not."""

    def follow(self, call: Callable[[Route], Result]) -> Result:
        """Calls each route, and gives the result of the one that the layer takes."""
        found = call(self.each[0])
        for route in self.each[1:]:
            assert route.is_meant is not None
            other = call(route)
            if jax.tree.map(jnp.shape, other) != jax.tree.map(jnp.shape, found):
                raise ValueError(
                    f"layer is traced, but layers {self.each[0].store.layers[0]} and {route.store.layers[0]} "
                    "would give results of different shapes; pass a Python int"
                )
            found = jax.tree.map(functools.partial(jnp.where, route.is_meant), other, found)
        return found


def find(
    state: State,
    name: str | None,
    layer: ArrayLike,
    fits: Callable[[Store], bool] = lambda store: True,
    by_window: bool = False,
) -> Routes:
    """A route for each store of this `name` that may hold the layer, or for each window in each of them.

    A traced layer may be only in a store that `fits` the call's rows.
    """
    index, exists = _as_layer(state, layer)
    windows = state.windows if by_window else (None,) * state.layers
    ways = [
        (group, store, window)
        for group, store in state.stores
        if store.name == name
        for window in dict.fromkeys(windows[x] for x in store.layers)
    ]
    if len(ways) == 1 and len(ways[0][1].layers) == state.layers:
        return Routes([Route(*ways[0], index)], index, exists)

    what = "keys" if name is None else repr(name)
    if is_concrete(index) and 0 <= (number := int(index)) < state.layers:
        for group, store, window in ways:
            if number in store.layers and window == windows[number]:
                return Routes(
                    [Route(group, store, window, np.int32(store.layers.index(number)))], index, exists
                )
        held = sorted({x for _, store, _ in ways for x in store.layers})
        raise ValueError(f"layer is {number}, which has no {what}; the layers that have are {held}")

    # If none fits, the first one's checks say why.
    ways = [way for way in ways if fits(way[1])] or ways[:1]
    # For each way and each of the model's layers, its place in the store, or -1 if it goes another way.
    places = np.full((len(ways), state.layers), -1, np.int32)
    for way, (_, store, window) in enumerate(ways):
        for place, number in enumerate(store.layers):
            places[way, number] = place if windows[number] == window else -1
    clamped, _ = checks.clamp_layer(index, state.layers)
    found = [jnp.where(exists, jnp.asarray(row)[clamped], -1) for row in places]
    if (places < 0).all(0).any():
        is_held = functools.reduce(jnp.maximum, found) >= 0
        exists &= checked(is_held, is_held | ~exists, f"layer has no {what} that the call's rows fit")
    each = [Route(*way, jnp.maximum(x, 0), x >= 0) for way, x in zip(ways, found, strict=True)]
    return Routes(each, index, exists)


def _as_layer(state: State, layer: ArrayLike) -> tuple[Array, Array]:
    """The layer's number, and whether the model has it."""
    if layer is None:
        raise ValueError(f"layer is None; expected one of the cache's {state.layers} layers")
    index = checks.as_layer(layer, "the cache", cast(Array, np.empty(state.layers)))
    exists = (index >= 0) & (index < state.layers)
    if is_concrete(exists) and is_concrete(state.step.lengths):
        require(exists, f"layer is {layer} but the cache has {state.layers} layers")
    return index, exists
