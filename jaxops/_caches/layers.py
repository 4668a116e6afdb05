"""The calls on one layer. Each finds the layer's routes, and hands the step's rows to a paged operator."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import routes, step_rows
from jaxops._caches.routes import Route
from jaxops._caches.state import State
from jaxops._core.pool import Pool
from jaxops._core.scaling import quantize
from jaxops._dispatch import checks
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.paged import paged_attention
from jaxops._ops.cache.paged import paged_cache_load
from jaxops._ops.indexer.paged import paged_lightning_indexer
from jaxops._ops.sparse.paged import paged_sparse_attention
from jaxops._parallel.sharding import variance, vary

Result = TypeVar("Result")
Options = dict[str, Any]
"""Keyword arguments, which the operator checks."""
_LayerRows = tuple[Array, dict[str, Array], dict[str, Array]]


def write(
    state: State,
    name: str | None,
    layer: ArrayLike,
    given: Mapping[str, ArrayLike],
    implementation: Implementation | None = None,
) -> State:
    """Stores this step's rows. `given` has the keys and then any values, by the caller's names for them."""
    step = state.step
    layer, exists = routes.as_layer(state, layer)
    taken = routes.find(state, name, layer)
    shapes = {label: step_rows.shape_of(step, label, rows) for label, rows in given.items()}
    unserved = step_rows.find_unserved(step, exists, shapes=(*shapes.items(),))
    k_scale, v_scale = _scales(state, layer) if name is None else (None, None)

    def put(route: Route, pool: Pool, label: str, rows: ArrayLike, scale: Array | None = None) -> Pool:
        granted = route.only(step.granted)
        start, runs = jnp.where(granted > 0, step.first, -1), step_rows.runs(step, shapes[label], granted)
        options = {"layer": route.layer, "scale": scale, "implementation": implementation}
        return route.group.put(pool, _as_rows(label, rows, pool), start, runs, **options)

    for route in taken:
        store = route.store
        (label, keys), *values = given.items()
        if store.scales is not None:
            keys, scales = _with_token_scales(_as_rows(label, keys, store.keys), dtype=store.keys.dtype)
            store = store.replace(scales=put(route, store.scales, label, scales))
        store = store.replace(keys=put(route, store.keys, label, keys, k_scale))
        if store.values is not None:
            store = store.replace(values=put(route, store.values, *values[0], v_scale))
        state = state.with_store(store)
    return state.replace(step=step.fail(unserved))


@jax.jit
def write_all(state: State, attention: dict[str, Array], further: dict[str, Array]) -> list[Pool]:
    """`state.pools` after a `write` of each layer's rows. It is jitted so that eager calls share the loop."""

    def write_layer(pools: list[Pool], layer: _LayerRows) -> tuple[list[Pool], None]:
        index, attention, further = layer
        written = write(state.with_pools(pools), None, index, attention)
        for name, rows in further.items():
            written = write(written, name, index, {f"pools[{name!r}]": rows})
        return written.pools, None

    # In a `shard_map`, each pool starts with the type that the loop will leave it in.
    scaled = (attention, state.k_scale, state.v_scale)
    pools = [
        vary(pool, variance((state.step, group.table, scaled if store.name is None else further[store.name])))
        for group, store in state.stores
        for pool in store.pools
    ]
    return lax.scan(write_layer, pools, (jnp.arange(state.layers), attention, further))[0]


def read(
    state: State, layer: ArrayLike, dtype: DTypeLike | None, implementation: Implementation | None
) -> tuple[Array, Array]:
    layer, _ = routes.as_layer(state, layer)
    k_scale, v_scale = _scales(state, layer)

    def load(route: Route, pool: Pool, scale: Array | None) -> Array:
        return paged_cache_load(
            route.group.as_pages(pool),
            route.group.page_table,
            route.only(state.step.lengths),
            max_len=state.step.max_len,
            scale=scale,
            dtype=dtype,
            layer=route.layer,
            implementation=implementation,
        )

    def load_both(route: Route) -> tuple[Array, Array]:
        keys = load(route, route.store.keys, k_scale)
        if route.store.values is None:
            return keys, keys[..., : route.store.value_dim]
        return keys, load(route, route.store.values, v_scale)

    return routes.follow(routes.find(state, None, layer), load_both)


def attend(
    state: State, layer: ArrayLike, q: ArrayLike, indices: ArrayLike | None, options: Options
) -> Array | tuple[Array, Array]:
    k_scale, v_scale = _scales(state, routes.as_layer(state, layer)[0])

    def on_route(route: Route, lengths: Array, options: Options) -> Array | tuple[Array, Array]:
        group, store = route.group, route.store
        values = store.value_dim if store.values is None else group.as_pages(store.values)
        pages = (group.as_pages(store.keys), values, group.page_table, lengths)
        if indices is None:
            return paged_attention(q, *pages, k_scale=k_scale, v_scale=v_scale, **options)
        return paged_sparse_attention(q, *pages, indices, k_scale=k_scale, v_scale=v_scale, **options)

    return _query(state, None, layer, q, options, on_route, marks=jnp.nan)


def select(
    state: State, name: str, layer: ArrayLike, q: ArrayLike, weights: ArrayLike, options: Options
) -> tuple[Array, Array]:
    def on_route(route: Route, lengths: Array, options: Options) -> tuple[Array, Array]:
        store, table = route.store, route.group.page_table
        return paged_lightning_indexer(
            q, store.keys, weights, table, lengths, k_scale=store.scales, **options
        )

    return _query(state, name, layer, q, options, on_route, marks=(-jnp.inf, -1))


def _query(
    state: State,
    name: str | None,
    layer: ArrayLike,
    q: ArrayLike,
    options: Options,
    operator: Callable[[Route, Array, Options], Result],
    marks: object,
) -> Result:
    """Calls `operator` with each route's lengths, rows, layer and window. Failed rows get the `marks`."""
    step = state.step
    layer, exists = routes.as_layer(state, layer)
    taken = routes.find(state, name, layer, by_window=True)
    shape = step_rows.shape_of(step, "q", q)
    unserved = step_rows.find_unserved_queries(step, exists, shape, options.get("tree_mask"))

    def call(route: Route) -> Result:
        granted = route.only(step.granted)
        q_lengths, q_offsets = step_rows.runs(step, shape, granted)
        known = dict(**options, q_lengths=q_lengths, q_offsets=q_offsets, layer=route.layer)
        if route.window:
            asked = route.window if options.get("window") is None else options["window"]
            known["window"] = min(route.window, checks.as_static_int("window", asked, 1))
        return operator(route, jnp.where(granted > 0, step.first + granted, 0), known)

    return step_rows.mark_failed(step, unserved, shape, routes.follow(taken, call), marks)


def _as_rows(name: str, x: ArrayLike, pool: Pool) -> Array:
    rows = checks.as_floats(name, x, fp8=True)
    heads, head_dim = pool.heads, pool.layout.head_dim
    if rows.shape[-2:] != (heads, head_dim):
        raise ValueError(f"{name} has shape {rows.shape} but the cache has {heads} heads of {head_dim}")
    return rows


def _scales(state: State, layer: Array) -> tuple[Array | None, Array | None]:
    return jax.tree.map(lambda scale: jnp.asarray(scale)[layer], (state.k_scale, state.v_scale))


@functools.partial(jax.jit, static_argnames="dtype")
def _with_token_scales(rows: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """`[..., G, D]` rows in fp8, and the `[..., 1, 1]` scales by which each token uses its whole range."""
    largest = jnp.abs(rows.astype(jnp.float32)).max((-2, -1), keepdims=True, initial=0)
    scales = jnp.maximum(largest / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)
    return quantize(rows, scales, dtype), scales
