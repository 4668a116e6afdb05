"""The calls on one layer. Each finds the layer's routes, and hands the step's rows to a paged operator."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import routes, step_rows
from jaxops._caches.groups import Store
from jaxops._caches.routes import Route, Routes
from jaxops._caches.state import State
from jaxops._caches.step import Step
from jaxops._core.pool import Pool
from jaxops._core.scaling import quantize
from jaxops._dispatch import checks
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.paged import paged_attention
from jaxops._ops.cache.paged import paged_cache_load
from jaxops._ops.sparse.paged import paged_sparse_attention
from jaxops._parallel.sharding import gathered, shard_of

Result = TypeVar("Result")
Options = dict[str, Any]
"""Keyword arguments, which the operator checks."""


def write(
    state: State,
    name: str | None,
    layer: ArrayLike,
    given: Mapping[str, ArrayLike],
    implementation: Implementation | None = None,
) -> State:
    """Stores this step's rows. `given` has the keys and then any values, by the caller's names for them."""
    step = step_of(state, name)
    shapes = {label: step_rows.shape_of(step, label, rows) for label, rows in given.items()}
    sizes = [checks.as_array(label, rows).shape[-2:] for label, rows in given.items()]

    def fits(store: Store) -> bool:
        return all(
            x == (pool.heads, pool.layout.head_dim) for x, pool in zip(sizes, store.pools, strict=False)
        )

    taken = routes.find(state, name, layer, fits)
    unserved = step_rows.find_unserved(step, taken.exists, shapes=(*shapes.items(),))
    if step is not state.step:  # A wrong layer fails a sequence that completes no entry too.
        unserved |= step_rows.find_unserved(state.step, taken.exists, shapes=())
    k_scale, v_scale = _scales(state, name, taken.layer)

    def put(route: Route, pool: Pool, label: str, rows: ArrayLike, scale: Array | None = None) -> Pool:
        granted = route.only(step.granted)
        start, runs = jnp.where(granted > 0, step.first, -1), step_rows.runs(step, shapes[label], granted)
        options = {"layer": route.layer, "scale": scale, "implementation": implementation}
        return route.group.put(pool, _as_rows(label, rows, pool), start, runs, **options)

    for route in taken.each:
        store = route.store
        (label, keys), *values = given.items()
        if store.scales is not None:
            keys, scales = _with_token_scales(_as_rows(label, keys, store.keys), dtype=store.keys.dtype)
            store = store.replace(scales=put(route, store.scales, label, scales))
        store = store.replace(keys=put(route, store.keys, label, keys, k_scale))
        if store.values is not None:
            store = store.replace(values=put(route, store.values, *values[0], v_scale))
        state = state.with_store(store)
    return state.replace(step=state.step.fail(unserved))


def step_of(state: State, name: str | None) -> Step:
    """The step, counted in the rows of the attention's keys or of a further pool."""
    return state.step if name is None else state.step.in_entries(state.find("pool", name)[0].compression)


def read(
    state: State, layer: ArrayLike, dtype: DTypeLike | None, implementation: Implementation | None
) -> tuple[Array, Array]:
    taken = routes.find(state, None, layer)
    k_scale, v_scale = _scales(state, None, taken.layer)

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

    return taken.follow(load_both)


def attend(
    state: State,
    name: str | None,
    layer: ArrayLike,
    q: ArrayLike,
    indices: ArrayLike | None,
    options: Options,
) -> Array | tuple[Array, Array]:
    def on_route(route: Route, lengths: Array, options: Options) -> Array | tuple[Array, Array]:
        group, store = route.group, route.store
        if store.scales is not None:
            raise ValueError(f"pool is {name!r}, which is scaled; attention takes no scale for each token")
        values = store.value_dim if store.values is None else group.as_pages(store.values)
        pages = (group.as_pages(store.keys), values, group.page_table, lengths)
        if indices is None:
            return paged_attention(q, *pages, **options)
        return paged_sparse_attention(q, *pages, indices, **options)

    # A further pool takes its layer's window only if it slides with that layer.
    group = None if name is None else state.find("pool", name)[0]
    by_window = group is None or (group.kind == "layers" and bool(group.window))
    taken = _find_for_queries(state, name, layer, q, by_window)
    k_scale, v_scale = _scales(state, name, taken.layer)
    options = dict(**options, k_scale=k_scale, v_scale=v_scale)
    return _query(state.step, taken, q, options, on_route, marks=jnp.nan)


def select(
    state: State,
    name: str | None,
    layer: ArrayLike,
    q: ArrayLike,
    indexer: Callable[..., tuple[Array, Array]],
    options: Options,
) -> tuple[Array, Array]:
    """Runs a paged indexer over a further pool, or with no `name` over the first head of the keys."""
    by_window = name is None or state.find("pool", name)[0].kind == "layers"
    taken = _find_for_queries(state, name, layer, q, by_window, grouped=False)
    k_scale, _ = _scales(state, name, taken.layer)

    def on_route(route: Route, lengths: Array, options: Options) -> tuple[Array, Array]:
        keys, table = route.store.keys, route.group.page_table
        scale = route.store.scales if k_scale is None else gathered(k_scale)[0]
        if name is None:
            keys, table = _first_head(route.store, table)
        return indexer(q, keys, page_table=table, lengths=lengths, k_scale=scale, **options)

    return _query(state.step, taken, q, options, on_route, marks=(-jnp.inf, -1))


def _first_head(store: Store, table: Array) -> tuple[Pool, Array]:
    """The keys as a pool in which each head of a page is a page, and a table of the first heads."""
    heads, data = store.shape[0], store.keys.data
    if shard_of(data).shape[2] != heads:
        raise ValueError(
            "name is None, but the keys' heads are sharded, so only one device has the first; "
            "store the indexer's keys in a pool of their own"
        )
    as_pages = data.reshape(len(data), -1, 1, *data.shape[3:])
    return store.keys.with_data(as_pages), jnp.where(table >= 0, table * heads, -1)


def _find_for_queries(
    state: State, name: str | None, layer: ArrayLike, q: ArrayLike, by_window: bool, grouped: bool = True
) -> Routes:
    step_rows.shape_of(state.step, "q", q)
    heads, dim = checks.as_array("q", q).shape[-2:]

    def fits(store: Store) -> bool:
        return store.keys.layout.head_dim == dim and not (grouped and heads % store.keys.heads)

    return routes.find(state, name, layer, fits, by_window)


def _query(
    step: Step,
    taken: Routes,
    q: ArrayLike,
    options: Options,
    operator: Callable[[Route, Array, Options], Result],
    marks: object,
) -> Result:
    """Calls `operator` with each route's lengths, rows, layer and masks. Failed rows get the `marks`."""
    shape = step_rows.shape_of(step, "q", q)
    unserved = step_rows.find_unserved_queries(step, taken.exists, shape, options.get("tree_mask"))

    def call(route: Route) -> Result:
        group, granted = route.group, route.only(step.granted)
        q_lengths, q_offsets = step_rows.runs(step, shape, granted)
        known = dict(**options, q_lengths=q_lengths, q_offsets=q_offsets, layer=route.layer)
        if window := group.pool_window or route.window:
            asked = window if options.get("window") is None else options["window"]
            known["window"] = min(window, checks.as_static_int("window", asked, 1))
        if group.compression > 1:
            if options.get("tree_mask") is not None:
                raise ValueError(
                    f"tree_mask was given for the compressed pool {route.store.name!r}, but the branches of "
                    "a tree would each need entries of their own; verify one chain of drafts, and rewind"
                )
            positions = step_rows.positions(step, shape, None)
            known = {"q_positions": positions} | dict(**known, compression=group.compression)
        return operator(route, group.rows_for(jnp.where(granted > 0, step.first + granted, 0)), known)

    return step_rows.mark_failed(step, unserved, shape, taken.follow(call), marks)


def _as_rows(name: str, x: ArrayLike, pool: Pool) -> Array:
    rows = checks.as_floats(name, x, fp8=True)
    heads, head_dim = pool.heads, pool.layout.head_dim
    if rows.shape[-2:] != (heads, head_dim):
        raise ValueError(f"{name} has shape {rows.shape} but the cache has {heads} heads of {head_dim}")
    return rows


def _scales(state: State, name: str | None, layer: Array) -> tuple[Array | None, Array | None]:
    """Those of `create`, which are not for further pools."""
    scales = (state.k_scale, state.v_scale) if name is None else (None, None)
    return jax.tree.map(lambda scale: jnp.asarray(scale)[layer], scales)


@functools.partial(jax.jit, static_argnames="dtype")
def _with_token_scales(rows: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """`[..., G, D]` rows in fp8, and the `[..., 1, 1]` scales by which each token uses its whole range."""
    largest = jnp.abs(rows.astype(jnp.float32)).max((-2, -1), keepdims=True, initial=0)
    scales = jnp.maximum(largest / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)
    return quantize(rows, scales, dtype), scales
