"""What `KVCache` and `PagedKVCache` share: the protocol of a step, and every method built on it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import bookkeeping, drafts, placement, routes, snapshots, step_rows
from jaxops._caches.failures import fail, mark_rows
from jaxops._caches.routes import Route
from jaxops._caches.state import CacheState, Part
from jaxops._core.pool import Pool
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.paged import paged_attention
from jaxops._ops.cache.paged import paged_cache_load, paged_cache_store
from jaxops._ops.sparse.paged import paged_sparse_attention
from jaxops._parallel.sharding import is_concrete, variance, vary


@dataclasses.dataclass(frozen=True, repr=False)
class BaseCache(CacheState):
    """A step is one `extend`, then a `write` and an `attend` for each layer.

    Every method returns a new cache. Under `jit` with the cache donated, that happens in place. Whatever the
    order of calls, each of a sequence's rows holds what was written for it, or zeros.

    A bad value raises a `ValueError`. Under `jit` it cannot, so the sequences that the call would have
    changed are marked in `failed` and emptied, and the others go on. `attend` gives a failed sequence NaN and
    `extend` refuses it, until it is freed or replaced.
    """

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def __repr__(self) -> str:
        if not hasattr(self.keys.data, "shape"):  # Such as a tree of partition specs.
            return f"{type(self).__name__}(keys={self.keys.data}, lengths={self.lengths}, ...)"
        heads = f"kv_heads={self.keys.data.shape[-3]}, head_dim={self.keys.layout.head_dim}"
        sizes = f"layers={self.layers}, max_len={self.max_len}, {heads}"
        return f"{type(self).__name__}({sizes}, dtype={self.keys.dtype}, lengths={self.lengths})"

    def partition_specs(self, *, heads: Any = None, sequences: Any = None) -> Any:
        """A `jax.P` for each array of this cache, to give to `jax.device_put`, `jit` or `shard_map`.

        Args:
            heads: The mesh axis, or axes, that divide the key heads. Storage with one head is replicated.
            sequences: Those that divide the sequences of a `KVCache`.

        Under `jax.set_mesh`, a division that does not come out even raises a `ValueError` with the fix.
        """
        return placement.partition_specs(self, heads, sequences)

    @refuses_symbolic_sizes
    def extend(self, counts: ArrayLike) -> tuple[Self, Array]:
        """Starts a step, reserving room in every layer for `counts` (a scalar or `[B]`) new tokens.

        Returns the cache and `admitted`, `[B]`. A sequence that does not fit is refused whole: it keeps
        its tokens, its rows in this step's `write` are ignored, and `attend` gives it zeros. The new
        tokens are zero until they are written.
        """
        return self._extend(counts, rows=None)

    @refuses_symbolic_sizes
    def positions(self, shape: tuple[int, ...], *, tree_mask: ArrayLike | None = None) -> Array:
        """Where this step's rows stand in their sequences, as a rotary embedding needs; -1 for padding.

        `shape` is `(B, T)`, or `(tokens,)` for packed rows. The result is int32 of that shape. With the
        `tree_mask` of `attend`, a row stands at the step's start plus its depth in the tree.
        """
        return step_rows.positions(self, shape, tree_mask)

    @refuses_symbolic_sizes
    def write(
        self,
        layer: ArrayLike,
        k: ArrayLike,
        v: ArrayLike | None = None,
        *,
        implementation: Implementation | None = None,
    ) -> Self:
        """Stores one layer's keys and values for this step's tokens. A latent cache takes no `v`.

        `k` and `v` are `[B, T, G, D]`, where `T` is at least the largest count, or `[tokens, G, D]` with
        the sequences' rows packed end to end by the counts given to `extend`. Too few rows raise; under
        `jit`, each sequence that lacks one fails.
        """
        given = self._keys_and_values(k, v)
        layer = routes.as_layer(self, layer)
        unserved = step_rows.find_unserved(self, layer, given)
        scales = {"k": _of_layer(self.k_scale, layer), "v": _of_layer(self.v_scale, layer)}
        parts = self._parts()
        written = {}
        for route in routes.to_pools(self, layer):
            view = self._along(route)
            for (name, rows), pool in zip(given.items(), (route.keys, route.values), strict=False):
                options = {"scale": scales[name], "implementation": implementation}
                written[pool] = view._store(name, parts[pool], route.layer, rows, **options)
        return fail(self._with_pools(written), unserved)

    @overload
    def attend(
        self, layer: ArrayLike, q: ArrayLike, *, return_lse: Literal[False] = False, **options: Any
    ) -> Array: ...
    @overload
    def attend(
        self, layer: ArrayLike, q: ArrayLike, *, return_lse: Literal[True], **options: Any
    ) -> tuple[Array, Array]: ...
    @overload
    def attend(
        self, layer: ArrayLike, q: ArrayLike, *, return_lse: bool, **options: Any
    ) -> Array | tuple[Array, Array]: ...
    @refuses_symbolic_sizes
    def attend(
        self, layer: ArrayLike, q: ArrayLike, *, indices: ArrayLike | None = None, **options: Any
    ) -> Array | tuple[Array, Array]:
        """Attends this step's queries, padded or packed like the rows of `write`, to one layer.

        `options` are `paged_attention`'s: `causal`, `scale`, `window`, `soft_cap`, `sinks`, `tree_mask`,
        `return_lse` and `implementation`. A window layer applies its own window too. With `indices`,
        `[B, T, K]` or `[tokens, K]`, each query attends only to those positions, and `options` are
        `paged_sparse_attention`'s, such as `block_size` and `tree_mask`. An axis `G` before `K` gives each
        key head a list.

        The rows of a failed sequence are NaN. Under `jit`, so are those of one that has too few rows in `q`,
        and those of the whole step if the layer does not exist.
        """
        layer = routes.as_layer(self, layer)
        failed_rows = step_rows.find_failed_rows(self, layer, q, options.get("tree_mask"))
        options = dict(
            **options, k_scale=_of_layer(self.k_scale, layer), v_scale=_of_layer(self.v_scale, layer)
        )
        if indices is None:
            taken = routes.to_windows(self, layer)
            results = [self._along(x)._attend_densely(x, q, options) for x in taken]
            return mark_rows(routes.meant(taken, results), failed_rows, jnp.nan)

        slots, options = step_rows.within_step(self, layer, q, indices, options)
        taken = routes.to_pools(self, layer)
        results = [
            paged_sparse_attention(q, *self._along(x)._attended(x), slots, layer=x.layer, **options)
            for x in taken
        ]
        return mark_rows(routes.meant(taken, results), failed_rows, jnp.nan)

    @refuses_symbolic_sizes
    def append(
        self, k: ArrayLike, v: ArrayLike | None = None, counts: ArrayLike | None = None
    ) -> tuple[Self, Array]:
        """`extend`, then `write` for every layer. `k` and `v` are `[layers, B, T, G, D]`.

        `counts` defaults to `T`. Returns the cache and `admitted`.
        """
        given = {name: checks.as_floats(name, x, fp8=True) for name, x in self._keys_and_values(k, v).items()}
        for name, x in given.items():
            if x.ndim != 5 or len(x) != self.layers:
                expected = f"[{self.layers}, B, T, G, D], all layers"
                raise ValueError(f"{name} has shape {x.shape}; expected {expected}")
        rows = given["k"].shape[2]
        cache, admitted = self._extend(rows if counts is None else counts, rows)
        return cache._with_pools(_write_layers(cache, *given.values())), admitted

    def read(
        self,
        layer: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[Array, Array]:
        """One layer's real keys and values, each `[B, max_len, G, D]`.

        They are zero past the lengths, in a failed sequence, and where a window layer has given its pages
        back.
        """
        layer = routes.as_layer(self, layer)
        parts = self._parts()

        def load(route: Route, name: str, scale: Array | None) -> Array:
            options: dict[str, Any] = {"max_len": self.max_len, "layer": route.layer, "dtype": dtype}
            options |= {"scale": _of_layer(scale, layer), "implementation": implementation}
            return paged_cache_load(*self._as_pages(parts[name]), route.only(self.lengths), **options)

        taken = routes.to_pools(self, layer)
        keys = routes.meant(taken, [load(x, x.keys, self.k_scale) for x in taken])
        if isinstance(self.values, int):
            return keys, keys[..., : self.values]
        return keys, routes.meant(taken, [load(x, x.values, self.v_scale) for x in taken])

    def rewind(self, counts: ArrayLike) -> Self:
        """Forgets the last `counts` (a scalar or `[B]`) tokens of each sequence. Losing any ends its step.

        Asking for more than `rewindable` raises; under `jit` that sequence fails.
        """
        return bookkeeping.rewind(self, self._per_sequence("counts", counts))[0]

    @refuses_symbolic_sizes
    def keep(self, rows: ArrayLike) -> Self:
        """Forgets all of this step's rows but `rows`, such as a tree's accepted path, and ends the step.

        `rows` is `[B, n]`: each sequence's own row numbers, ascending and padded with -1. They move together
        in every layer and pool. A sequence that has no rows in this step is left as it is.
        """
        return drafts.keep(self, rows)

    def snapshot(self, sequence: ArrayLike, *, max_len: int | None = None) -> dict[str, Any]:
        """All that one sequence holds, in a stored format that any cache of the same model can `restore`.

        Called eagerly it gives NumPy arrays, for `np.savez` or `safetensors.numpy.save_file`. `max_len` is
        how many tokens the arrays have room for. It defaults to the sequence's, and is needed under `jit`.
        A failed sequence raises; under `jit` it gives a snapshot that `restore` refuses.
        """
        return snapshots.snapshot(self, sequence, max_len)

    def restore(self, sequence: ArrayLike, snapshot: Mapping[str, Any]) -> tuple[Self, Array]:
        """Replaces a sequence with a `snapshot`, and ends its step. Returns the cache and `admitted`.

        If there is no room, nothing changes. A snapshot that is damaged or is another model's raises; under
        `jit`, one that differs only in the values of its entries is not admitted.
        """
        return snapshots.restore(self, sequence, snapshot)

    def free(self, finished: ArrayLike) -> Self:
        """Empties the sequences in `finished`, a bool `[B]` mask or distinct indices, and ends their step."""
        mask = checks.as_given("finished", finished)
        if mask.dtype != bool:
            return bookkeeping.free(self, checks.as_indices("finished", finished))[0]
        if mask.shape not in ((), (self.sequences,)):
            raise ValueError(f"finished has shape {mask.shape} but the cache has {self.sequences} sequences")
        return bookkeeping.free(self, mask)[0]

    def reorder(self, sources: ArrayLike) -> Self:
        """Makes sequence `b` a copy of `sources[b]`, as beam search does.

        A source of -1 leaves a sequence as it is. The step ends for those that are replaced or copied.
        """
        return bookkeeping.reorder(self, self._per_sequence("sources", sources))[0]

    def fork(self, source: ArrayLike, target: ArrayLike) -> Self:
        """Replaces sequence `target` with a copy of `source`, and ends the step of both.

        Each is an index or an array of them; one source may have many targets. A pair with -1 is skipped.
        """
        sources = checks.as_indices("source", source)
        targets = checks.as_indices("target", target)
        if sources.shape not in ((), targets.shape):
            raise ValueError(f"source has shape {sources.shape} but target has {targets.shape}; they pair up")
        return bookkeeping.fork(self, sources, targets)[0]

    def _per_sequence(self, name: str, x: ArrayLike) -> Array:
        return checks.as_per_sequence(name, x, self.sequences, f"the cache has {self.sequences} sequences")

    def _extend(self, counts: ArrayLike, rows: int | None) -> tuple[Self, Array]:
        counts = self._per_sequence("counts", counts)
        # Outside `jit`, clearing one row copies the storage, so it is done as seldom as possible.
        cache, (admitted, work) = bookkeeping.extend(self, counts, rows, np.bool_(is_concrete(self.lengths)))
        return cache._prepare_rows(work), admitted

    def _keys_and_values(self, k: ArrayLike, v: ArrayLike | None) -> dict[str, ArrayLike]:
        if isinstance(self.values, int):
            if v is not None:
                raise ValueError(
                    f"v was given, but the cache is latent: its values are k[..., :{self.values}]"
                )
            return {"k": k}
        if v is None:
            raise ValueError("v is missing; only a cache created with latent=True stores keys alone")
        return {"k": k, "v": v}

    def _along(self, route: Route) -> Self:
        """The cache as a route sees it: with no rows in this step, if the layer takes another."""
        return dataclasses.replace(self, _granted=route.only(self._granted))

    def _attended(self, route: Route) -> tuple[Pool, Pool | int, Array, Array]:
        """The keys, values, table and lengths that this step's queries see."""
        parts = self._parts()
        keys, table = self._as_pages(parts[route.keys])
        values = int(self.values) if isinstance(self.values, int) else self._as_pages(parts[route.values])[0]
        return keys, values, table, self._attended_lengths

    @property
    def _attended_lengths(self) -> Array:
        """The lengths, but 0 for a sequence with no rows in this step."""
        return jnp.where(self._granted > 0, self._first + self._granted, 0)

    def _attend_densely(self, route: Route, q: ArrayLike, options: dict[str, Any]) -> Any:
        rows: dict[str, Any] = step_rows.describe(self, "q", q, "q_lengths")
        if route.window:
            asked = options.get("window")
            asked = route.window if asked is None else checks.as_static_int("window", asked, 1)
            options = options | {"window": min(asked, route.window)}
        keys, values, table, lengths = self._attended(route)
        return paged_attention(q, keys, values, table, lengths, layer=route.layer, **rows, **options)

    def _store(self, name: str, part: Part, layer: Any, rows: ArrayLike, **options: Any) -> Pool:
        options |= step_rows.describe(self, name, rows, "counts")
        heads, head_dim = part.pool.heads, part.pool.shape[-1]
        if (shape := checks.as_array(name, rows).shape)[-2:] != (heads, head_dim):
            raise ValueError(f"{name} has shape {shape} but the cache has {heads} heads of {head_dim}")
        step = jnp.where(self._granted > 0, self._first, -1)
        return self._put(part, rows, step, layer=layer, **options)

    def _put(self, part: Part, rows: ArrayLike, step: Array, **options: Any) -> Pool:
        return part.pool.with_data(paged_cache_store(*self._as_pages(part), rows, step, **options).data)


@jax.jit
def _write_layers(cache: BaseCache, *rows: Array) -> dict[str, Pool]:
    """The keys and values after a `write` of each layer. It is jitted so that eager calls share the loop."""

    def keys_and_values(cache: BaseCache) -> dict[str, Pool]:
        names = ("keys", "values", "window_keys", "window_values")
        return {name: part.pool for name, part in cache._parts().items() if name in names}

    def write_layer(stored: dict[str, Pool], layer: tuple[Array, ...]) -> tuple[dict[str, Pool], None]:
        return keys_and_values(cache._with_pools(stored).write(*layer)), None

    stacked = (jnp.arange(cache.layers), *rows)
    stored = vary(keys_and_values(cache), variance((cache, stacked)))  # As the loop will leave them.
    return lax.scan(write_layer, stored, stacked)[0]


def _of_layer(scale: Array | None, layer: Any) -> Array | None:
    return None if scale is None else jnp.asarray(scale)[layer]
