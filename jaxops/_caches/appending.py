"""`append`: checks the rows of every layer and pool, and writes them in one loop for each shape."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._caches import layers, step_rows
from jaxops._caches.node import Node, static
from jaxops._caches.state import State
from jaxops._core.pool import Pool
from jaxops._dispatch import checks
from jaxops._parallel.sharding import variance, vary

LayerRows = ArrayLike | Sequence[ArrayLike | None]
"""`[layers, B, T, G, D]`, or one `[B, T, G, D]` for each layer."""


class Batch(Node):
    """What one loop writes."""

    rows: dict[str, Array]
    """`[layers, B, T, heads, D]`, by the caller's names for them."""
    layers: tuple[int, ...] = static()
    name: str | None = static()

    @property
    def room(self) -> list[int]:
        return [x.shape[2] for x in self.rows.values()]


def as_batches(
    state: State, attention: Mapping[str, LayerRows], pools: Mapping[str, ArrayLike] | None
) -> tuple[list[Batch], int]:
    """Also gives `T`."""
    names = list(state.further_pools)
    pools = {} if pools is None else pools
    if not isinstance(pools, Mapping):
        raise TypeError(f"pools is a {type(pools).__name__}; expected a dict of rows by the pool's name")
    if set(pools) != set(names):
        raise ValueError(
            f"pools has rows for {list(pools)}, but the pools added by with_pool are {names}; "
            "give append the rows of each, as pools={name: rows}, or use extend, write and write_pool"
        )
    alike: dict[object, list[int]] = {}
    for store in state.attention_stores:
        alike.setdefault((store.shape, store.value_dim), []).extend(store.layers)
    batches = [
        Batch(
            {label: _of_layers(label, x, numbers, state.layers) for label, x in attention.items()},
            numbers,
            None,
        )
        for numbers in (tuple(sorted(x)) for x in alike.values())
    ]
    for name, (_, store) in state.further_pools.items():
        label = f"pools[{name!r}]"
        batches.append(Batch({label: _as_stack(label, pools[name], len(store.layers))}, store.layers, name))
    rows = batches[0].room[0]
    by_token = [x for x in batches if x.name is None or state.further_pools[x.name][0].compression == 1]
    if any(room != rows for batch in by_token for room in batch.room):
        raise ValueError(f"k has {rows} rows for each sequence; v and pools must have as many")
    return batches, rows


def _of_layers(label: str, x: LayerRows, numbers: tuple[int, ...], count: int) -> Array:
    if len(numbers) == count:
        return _as_stack(label, x, count)
    if not isinstance(x, list | tuple) or len(x) != count:
        raise ValueError(
            f"{label} must list the rows of each of the {count} layers, since their shapes differ"
        )
    rows = [checks.as_floats(f"{label}[{i}]", x[i], fp8=True) for i in numbers]
    if len({layer.shape for layer in rows}) > 1:
        raise ValueError(f"{label} has the shapes {[y.shape for y in rows]} for the like layers {numbers}")
    return _as_stack(label, jnp.stack(rows), len(numbers))


def _as_stack(label: str, x: LayerRows, count: int) -> Array:
    rows = checks.as_floats(label, x, fp8=True)
    if rows.ndim != 5 or len(rows) != count:
        raise ValueError(f"{label} has shape {rows.shape}; expected [{count}, B, T, G, D], all layers")
    return rows


def write(state: State, batches: list[Batch]) -> State:
    """`extend` has checked the rows for tokens. A sequence that lacks one for an entry fails here."""
    written = state.with_pools(_written_pools(state, batches))
    for batch in batches:
        if (step := layers.step_of(state, batch.name)) is not state.step:
            shapes = tuple((label, x.shape[1:3]) for label, x in batch.rows.items())
            written = written.replace(
                step=written.step.fail(step_rows.find_unserved(step, True, shapes=shapes))
            )
    return written


@jax.jit  # So that eager calls share the loops.
def _written_pools(state: State, batches: list[Batch]) -> list[Pool]:
    for batch in batches:
        state = state.with_pools(_write_layers(state, batch))
    return state.pools


def _write_layers(state: State, batch: Batch) -> list[Pool]:
    def write_layer(pools: list[Pool], layer: tuple[Array, dict[str, Array]]) -> tuple[list[Pool], None]:
        return layers.write(state.with_pools(pools), batch.name, *layer).pools, None

    # In a `shard_map`, each pool starts with the type that the loop will leave it in.
    sources = (state.step, batch.rows, (state.k_scale, state.v_scale) if batch.name is None else ())
    pools = [
        vary(pool, variance((sources, group.table)))
        if store.name == batch.name and store.layers[0] in batch.layers
        else pool
        for group, store in state.stores
        for pool in store.pools
    ]
    return lax.scan(write_layer, pools, (jnp.array(batch.layers, jnp.int32), batch.rows))[0]
