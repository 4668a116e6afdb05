"""Finds a layer's store and its window.

Layers lie in several stores, and a window is static. A traced layer may therefore take any of several
routes. Each is called, with no rows for those that are not meant, which then cost next to nothing. A
`lax.cond` would copy the pools.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._caches.groups import Group, Store
from jaxops._caches.requirements import require
from jaxops._caches.state import State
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


def as_layer(state: State, layer: ArrayLike) -> tuple[Array, Array]:
    """The layer's number, and whether it exists. An eager call raises if it does not."""
    if layer is None:
        raise ValueError(f"layer is None; expected one of the cache's {state.layers} layers")
    index = checks.as_layer(layer, "the cache", cast(Array, np.empty(state.layers)))
    exists = (index >= 0) & (index < state.layers)
    if is_concrete(exists) and is_concrete(state.step.lengths):
        require(exists, f"layer is {layer} but the cache has {state.layers} layers")
    return index, exists


def find(state: State, name: str | None, layer: Array, by_window: bool = False) -> list[Route]:
    """A route for each store of this `name` that may hold the layer, or for each window in each of them."""
    windows = state.windows if by_window else (None,) * state.layers
    ways = [
        (group, store, window)
        for group, store in state.stores
        if store.name == name
        for window in dict.fromkeys(windows[x] for x in store.layers)
    ]
    if not ways:
        raise ValueError(f"name is {name!r}, but the pools added by with_pool are {list(state.named_stores)}")
    if len(ways) == 1 and len(ways[0][1].layers) == state.layers:
        return [Route(*ways[0], layer)]

    # For each way and each of the model's layers, its place in the store, or -1 if it goes another way.
    places = np.full((len(ways), state.layers), -1, np.int32)
    for way, (_, store, window) in enumerate(ways):
        for place, number in enumerate(store.layers):
            places[way, number] = place if windows[number] == window else -1
    if is_concrete(layer) and 0 <= int(layer) < state.layers:
        return [Route(*way, x) for way, x in zip(ways, places[:, int(layer)], strict=True) if x >= 0]
    layer, exists = checks.clamp_layer(layer, state.layers)
    found = [jnp.asarray(row)[layer] for row in places]
    return [Route(*way, jnp.maximum(x, 0), (x >= 0) & exists) for way, x in zip(ways, found, strict=True)]


def follow(routes: Sequence[Route], call: Callable[[Route], Result]) -> Result:
    """Calls each route, and gives the result of the one that the layer takes."""
    found = call(routes[0])
    for route in routes[1:]:
        assert route.is_meant is not None
        found = jax.tree.map(functools.partial(jnp.where, route.is_meant), call(route), found)
    return found
