"""Finds a layer's pools and its window.

Full layers and window layers lie in different pools, and a window is static. A traced layer may therefore
take any of several routes. Each is called, with no rows for those that are not meant, which then cost next
to nothing. A `lax.cond` would copy the pools.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._caches.requirements import require
from jaxops._caches.state import CacheState, Windows
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete


class Route(NamedTuple):
    keys: str
    """The name of the keys' pool."""
    values: str
    layer: Any
    """The layer's number in those pools."""
    window: int | None
    is_meant: Array | None = None
    """Whether the layer takes this route, or None if that is known."""

    def only(self, counts: Array) -> Array:
        """`counts` if the layer takes this route, and otherwise zeros."""
        return counts if self.is_meant is None else jnp.where(self.is_meant, counts, 0)


def as_windows(windows: Any, layers: int) -> Windows | None:
    if windows is None:
        return None
    if not isinstance(windows, Sequence | np.ndarray) or len(windows) != layers:
        raise ValueError(
            f"windows is {windows!r}; expected one entry for each of the {layers} layers: "
            "an int, or None for a full layer"
        )
    found = tuple(
        None if window is None else checks.as_static_int(f"windows[{layer}]", window, 1)
        for layer, window in enumerate(windows)
    )
    return found if any(found) else None


def as_layer(cache: CacheState, layer: Any) -> Any:
    if layer is None:
        raise ValueError(f"layer is None; expected one of the cache's {cache.layers} layers")
    index = checks.as_layer(layer, "the cache", cast(Array, np.empty(cache.layers)))
    if is_concrete(index) and is_concrete(cache.lengths):
        require(is_known(cache, index), f"layer is {layer} but the cache has {cache.layers} layers")
    return index


def is_known(cache: CacheState, layer: Any) -> bool:
    """Whether the layer exists, and is not traced."""
    return is_concrete(layer) and 0 <= int(layer) < cache.layers


def to_pools(cache: CacheState, layer: Any) -> list[Route]:
    """The routes for a call that does not need the window: at most two."""
    return _routes(cache, layer, [window and cache._widest_window for window in cache.windows or ()])


def to_windows(cache: CacheState, layer: Any) -> list[Route]:
    """A route for each window that the layer may have."""
    return _routes(cache, layer, cache.windows or ())


def _routes(cache: CacheState, layer: Any, windows: Sequence[int | None]) -> list[Route]:
    if not windows:
        return [Route("keys", "values", layer, None)]
    is_full = np.array([window is None for window in windows])
    places = (np.where(is_full, is_full.cumsum(), (~is_full).cumsum()) - 1).astype(np.int32)

    def route(window: int | None, place: Any, is_meant: Array | None = None) -> Route:
        kind = "window_" if window else ""
        return Route(f"{kind}keys", f"{kind}values", place, window, is_meant)

    if is_known(cache, layer):
        return [route(windows[int(layer)], places[int(layer)])]
    layer, exists = checks.clamp_layer(layer, len(windows))
    place = jnp.asarray(places)[layer]
    meant = {window: jnp.array([x == window for x in windows])[layer] & exists for window in windows}
    return [route(window, jnp.where(is_meant, place, 0), is_meant) for window, is_meant in meant.items()]


def meant(routes: Sequence[Route], results: Sequence[Any]) -> Any:
    """The result of the route that the layer takes."""
    found = results[0]
    for route, result in zip(routes[1:], results[1:], strict=True):
        assert route.is_meant is not None
        found = jax.tree.map(functools.partial(jnp.where, route.is_meant), result, found)
    return found


def first_seen(cache: CacheState, layer: Any, positions: Array) -> Array:
    """The first position that the layer's queries see, if they stand at `positions`."""
    assert cache.windows
    reach = jnp.array([min(window or cache.max_len, cache.max_len) for window in cache.windows], jnp.int32)
    return jnp.maximum(positions - reach[layer] + 1, 0)
