"""What `KVCache` and `PagedKVCache` share: the protocol of a step, and every method built on it."""

import dataclasses
import math
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import bookkeeping
from jaxops._caches.state import CacheState
from jaxops._core.jax_internals import checked
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.ragged import find_runs, starts_of
from jaxops._core.sizes import round_up
from jaxops._core.target import find_mesh, find_target
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation
from jaxops._ops.attention.paged import paged_attention
from jaxops._ops.cache.paged import paged_cache_load, paged_cache_store
from jaxops._ops.sparse.paged import paged_sparse_attention
from jaxops._parallel.partition import names_of
from jaxops._parallel.sharding import gathered, is_concrete, sharded_like, variance, vary


def as_layer_scales(name: str, scale: ArrayLike | None, layers: int, heads: int) -> Array | None:
    if scale is None:
        return None
    array = checks.as_array(name, scale)
    if array.shape not in ((), (heads,), (layers, heads), (layers, 1)):
        raise ValueError(
            f"{name} has shape {array.shape}; expected a scalar, [{heads}] or [{layers}, {heads}]"
        )
    # A copy, since donating one buffer twice is an error.
    return jnp.array(jnp.broadcast_to(array, (layers, heads)), jnp.float32, copy=True)


def device_layout(dtype: DTypeLike, page_size: int, head_dim: int, tile: int | None = None) -> PageLayout:
    """The layout for the default device. With `tile`, a page is unfolded rows, a multiple of that many."""
    layout = PageLayout.plain(checks.as_float_dtype("dtype", dtype), page_size, head_dim)
    layout = layout.padded(round_up(page_size, tile or 1), head_dim)
    return layout.for_platform(find_target().platform, may_fold=tile is None)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        checks.as_static_int(name, size, 1)


def _check_division(num_heads: int, heads: Any, num_sequences: int, sequences: Any, mesh: Any) -> None:
    """JAX would refuse these specs only where they are used, and would name neither the cause nor a fix."""
    by_head, by_sequence = (
        math.prod(mesh.shape.get(x, 1) for x in names_of(axes)) for axes in (heads, sequences)
    )
    if num_heads > 1 and num_heads % by_head:
        total = math.lcm(num_heads, by_head)
        raise ValueError(
            f"heads is {heads!r}, which has {by_head} devices, but the cache has {num_heads} key heads. "
            f"Create it with kv_heads={total}, and write jnp.repeat(x, {total // num_heads}, axis=-2) of the "
            "keys and the values, which changes no result. Or shard the heads over fewer devices."
        )
    if num_sequences % by_sequence:
        raise ValueError(
            f"sequences is {sequences!r}, which has {by_sequence} devices, but the cache has {num_sequences} "
            f"sequences. Create it with sequences={round_up(num_sequences, by_sequence)}, some of them idle."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class BaseCache(CacheState):
    """A step is one `extend`, then a `write` and an `attend` for each layer.

    Every method returns a new cache. Under `jit` with the cache donated, that happens in place. Whatever the
    order of calls, each of a sequence's rows holds what was written for it, or zeros.
    """

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def __repr__(self) -> str:
        if not hasattr(self.keys.data, "shape"):  # Such as a tree of partition specs.
            return f"{type(self).__name__}(keys={self.keys.data}, lengths={self.lengths}, ...)"
        layers, _, heads = self.keys.data.shape[-5:-2]
        sizes = (
            f"layers={layers}, max_len={self.max_len}, kv_heads={heads}, head_dim={self.keys.layout.head_dim}"
        )
        return f"{type(self).__name__}({sizes}, dtype={self.keys.dtype}, lengths={self.lengths})"

    def partition_specs(self, *, heads: Any = None, sequences: Any = None) -> Any:
        """A `jax.P` for each array of this cache, to give to `jax.device_put`, `jit` or `shard_map`.

        Args:
            heads: The mesh axis, or axes, that divide the key heads. Storage with one head is replicated.
            sequences: Those that divide the sequences of a `KVCache`.

        Under `jax.set_mesh`, a division that does not come out even raises a `ValueError` with the fix.
        """
        if sequences is not None and not self.keys.contiguous:
            raise ValueError(
                f"sequences is {sequences!r}, but a PagedKVCache's sequences share their pages. Shard it by "
                "head, or give each device a cache of its own, under jax.vmap or jax.shard_map."
            )
        _check_division(self.keys.heads, heads, self.sequences, sequences, find_mesh(self))

        def spec(x: Any) -> Any:
            if isinstance(x, Pool):
                return jax.tree.map(lambda _: jax.P(None, sequences, heads if x.heads > 1 else None), x)
            return jax.P(sequences)

        per_head = jax.P(None, heads if self.keys.heads > 1 else None)
        k_scale, v_scale = jax.tree.map(lambda _: per_head, (self.k_scale, self.v_scale))
        specs = jax.tree.map(spec, self, is_leaf=lambda x: isinstance(x, Pool))
        return dataclasses.replace(specs, k_scale=k_scale, v_scale=v_scale)

    @refuses_symbolic_sizes
    def extend(self, counts: ArrayLike) -> tuple[Self, Array]:
        """Starts a step, reserving room in every layer for `counts` (a scalar or `[B]`) new tokens.

        Returns the cache and `admitted`, `[B]`. A sequence that does not fit is refused whole: it keeps
        its tokens, its rows in this step's `write` are ignored, and `attend` gives it zeros. The new
        tokens are zero until they are written.
        """
        counts = self._per_sequence("counts", counts)
        # Outside `jit`, clearing one row copies the storage, so it is done as seldom as possible.
        cache, (admitted, work) = bookkeeping.extend(self, counts, np.bool_(is_concrete(self.lengths)))
        return cache._prepare_rows(work), admitted

    @refuses_symbolic_sizes
    def positions(self, shape: tuple[int, ...]) -> Array:
        """Where this step's rows stand in their sequences, as a rotary embedding needs; -1 for padding.

        `shape` is `(B, T)`, or `(tokens,)` for packed rows. The result is int32 of that shape.
        """
        if not isinstance(shape, tuple) or not shape or shape[:-1] not in ((), (self.sequences,)):
            raise ValueError(
                f"shape is {shape!r}; expected ({self.sequences}, T), or (tokens,) for packed rows"
            )
        rows = checks.as_static_int("shape", shape[-1], 0)
        first = self.lengths - self._granted
        granted = self._granted
        if len(shape) == 2:
            index = jnp.arange(rows, dtype=jnp.int32)[None]
            return jnp.where(index < granted[:, None], first[:, None] + index, -1)
        first, granted, requested = gathered((first, granted, self._requested))
        sequence, index, live = find_runs(starts_of(requested), granted, rows)
        return jnp.where(live, first[sequence] + index, -1)

    @refuses_symbolic_sizes
    def write(
        self, layer: ArrayLike, k: ArrayLike, v: ArrayLike, *, implementation: Implementation | None = None
    ) -> Self:
        """Stores one layer's keys and values for this step's tokens.

        `k` and `v` are `[B, T, G, D]`, where `T` is at least the largest count, or `[tokens, G, D]` with
        the sequences' rows packed end to end by the counts given to `extend`. Too few rows raise; under
        `jit`, the tokens that have no row are taken off the lengths instead.
        """
        keys = self._store("k", self.keys, layer, k, self.k_scale, implementation)
        values = self._store("v", self.values, layer, v, self.v_scale, implementation)
        cache = dataclasses.replace(self, keys=keys, values=values)
        return cache._drop_tokens_without_rows(k=k, v=v)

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

        `options` are `paged_attention`'s: `causal`, `scale`, `window`, `soft_cap`, `sinks`, `return_lse`
        and `implementation`. With `indices`, `[B, T, K]`, each of the padded queries attends only to those
        positions, and `options` are `paged_sparse_attention`'s.
        """
        keys, table = self._as_pages(self.keys)
        values, _ = self._as_pages(self.values)
        layer = checks.as_layer(layer, "the cache", keys)
        lengths = jnp.where(self._granted > 0, self.lengths, 0)
        scales: dict[str, Any] = {
            "k_scale": _of_layer(self.k_scale, layer),
            "v_scale": _of_layer(self.v_scale, layer),
        }
        step: dict[str, Any] = {**self._describe_rows("q", q, "q_lengths"), **scales}
        if indices is None:
            return paged_attention(q, keys, values, table, lengths, layer=layer, **step, **options)
        queries = checks.as_array("q", q)
        checks.check_rank("q, with indices,", queries, "B, T, H, D")
        live = self.positions(queries.shape[:2])[..., None] >= 0
        slots = jnp.where(live, checks.as_slots("indices", indices, queries), -1)
        return paged_sparse_attention(
            q, keys, values, table, lengths, slots, layer=layer, **scales, **options
        )

    @refuses_symbolic_sizes
    def append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike | None = None) -> tuple[Self, Array]:
        """`extend`, then `write` for every layer. `k` and `v` are `[layers, B, T, G, D]`.

        `counts` defaults to `T`. Returns the cache and `admitted`.
        """
        keys, values = (checks.as_floats(name, x, fp8=True) for name, x in (("k", k), ("v", v)))
        layers = self.keys.shape[0]
        for name, x in (("k", keys), ("v", values)):
            if x.ndim != 5 or len(x) != layers:
                raise ValueError(f"{name} has shape {x.shape}; expected [{layers}, B, T, G, D], all layers")
        rows = keys.shape[2]
        counts = self._per_sequence("counts", rows if counts is None else counts)
        cache, admitted = self.extend(checks.clamp_counts("counts", counts, self.sequences, rows))
        stored_keys, stored_values = _write_layers(cache, keys, values)
        return dataclasses.replace(cache, keys=stored_keys, values=stored_values), admitted

    def read(
        self,
        layer: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[Array, Array]:
        """One layer's real keys and values, each `[B, max_len, G, D]` and zero past the lengths."""
        layer = checks.as_layer(layer, "the cache", self.keys)

        def load(pool: Pool, scale: Array | None) -> Array:
            options: dict[str, Any] = {"max_len": self.max_len, "layer": layer, "dtype": dtype}
            options |= {"scale": _of_layer(scale, layer), "implementation": implementation}
            return paged_cache_load(*self._as_pages(pool), self.lengths, **options)

        return load(self.keys, self.k_scale), load(self.values, self.v_scale)

    def rewind(self, counts: ArrayLike) -> Self:
        """Forgets the last `counts` (a scalar or `[B]`) tokens of each sequence. Losing any ends its step."""
        return bookkeeping.rewind(self, self._per_sequence("counts", counts))[0]

    def free(self, finished: ArrayLike) -> Self:
        """Empties the sequences in `finished`, a boolean `[B]` mask or indices, and ends their step."""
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

    def _describe_rows(self, name: str, rows: ArrayLike, counts_name: str) -> dict[str, Array]:
        """The argument that tells an operator which of `rows` belong to which sequence."""
        shape = checks.as_array(name, rows).shape
        packed = len(shape) == 3
        if not packed and (len(shape) != 4 or shape[0] != self.sequences):
            expected = f"[{self.sequences}, T, heads, D], or packed [tokens, heads, D]"
            raise ValueError(f"{name} has shape {shape}; expected {expected}")
        # Under `jit`, only `checkify` can report this.
        if is_concrete(self._granted) and (longest := max(self._granted.tolist())):
            room, needed = (shape[0], sum(self._requested.tolist())) if packed else (shape[1], longest)
            if room < needed:
                raise ValueError(f"{name} has room for {room} rows, but extend announced {needed}")
        if packed:
            return {"q_offsets": jnp.pad(jnp.cumsum(gathered(self._requested)), (1, 0))}
        return {counts_name: self._granted}

    def _store(
        self,
        name: str,
        pool: Pool,
        layer: Any,
        rows: ArrayLike,
        scale: Array | None,
        implementation: Implementation | None,
    ) -> Pool:
        layer = checks.as_layer(layer, "the cache", pool)
        options: dict[str, Any] = self._describe_rows(name, rows, "counts")
        if (shape := checks.as_array(name, rows).shape)[-2:] != (pool.heads, pool.shape[-1]):
            raise ValueError(
                f"{name} has shape {shape} but the cache has {pool.heads} heads of {pool.shape[-1]}"
            )
        options |= {"scale": _of_layer(scale, layer), "layer": layer, "implementation": implementation}
        return self._put(
            pool, rows, jnp.where(self._granted > 0, self.lengths - self._granted, -1), **options
        )

    def _put(self, pool: Pool, rows: ArrayLike, step: Array, **options: Any) -> Pool:
        return pool.with_data(paged_cache_store(*self._as_pages(pool), rows, step, **options).data)

    def _drop_tokens_without_rows(self, **written: ArrayLike) -> Self:
        """Takes the step's tokens for which the `written` arrays have no rows off the lengths."""
        if is_concrete(self._granted):  # Then `_describe_rows` has found enough.
            return self
        granted = self._granted
        for name, rows in written.items():
            shape = checks.as_array(name, rows).shape
            room: Array | int = shape[1]
            if len(shape) == 3:
                room = sharded_like(jnp.maximum(shape[0] - starts_of(gathered(self._requested)), 0), granted)
            granted = checked(granted, granted <= room, f"{name} has fewer rows than extend announced")
            granted = jnp.minimum(granted, room)
        dropped = self._granted - granted
        cache = bookkeeping.shorten(self, dropped > 0, self.lengths - dropped)
        return dataclasses.replace(cache, _granted=granted)


@jax.jit
def _write_layers(cache: BaseCache, k: Array, v: Array) -> tuple[Pool, Pool]:
    """The keys and values after a `write` of each layer. It is jitted so that eager calls share the loop."""

    def write_layer(
        stored: tuple[Pool, Pool], rows: tuple[Array, Array, Array]
    ) -> tuple[tuple[Pool, Pool], None]:
        written = dataclasses.replace(cache, keys=stored[0], values=stored[1]).write(*rows)
        return (written.keys, written.values), None

    stacked = (jnp.arange(len(k)), k, v)
    stored = vary((cache.keys, cache.values), variance((cache, stacked)))  # As the loop will leave them.
    return lax.scan(write_layer, stored, stacked)[0]


def _of_layer(scale: Array | None, layer: Any) -> Array | None:
    return None if scale is None else jnp.asarray(scale)[layer]
