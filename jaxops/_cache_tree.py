"""What `KVCache` and `PagedKVCache` share: the protocol of a step, and every method built on it."""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks
from jaxops._dispatch import Implementation
from jaxops._jax_compat import checked
from jaxops._paged_attention import paged_attention
from jaxops._paged_cache import paged_cache_load, paged_cache_store
from jaxops._pool import PageLayout, Pool
from jaxops._sizes import round_up
from jaxops._target import find_target


def as_layer_scales(name: str, scale: ArrayLike | None, layers: int, heads: int) -> Array | None:
    if scale is None:
        return None
    array = _checks.as_array(name, scale)
    if array.shape not in ((), (heads,), (layers, heads), (layers, 1)):
        raise ValueError(
            f"{name} has shape {array.shape}; expected a scalar, [{heads}] or [{layers}, {heads}]"
        )
    # A copy, since donating one buffer twice is an error.
    return jnp.array(jnp.broadcast_to(array, (layers, heads)), jnp.float32, copy=True)


def device_layout(dtype: DTypeLike, page_size: int, head_dim: int, tile: int | None = None) -> PageLayout:
    """The layout for the default device. With `tile`, a page is unfolded rows, a multiple of that many."""
    layout = PageLayout.plain(_checks.as_float_dtype("dtype", dtype), page_size, head_dim)
    layout = layout.padded(round_up(page_size, tile or 1), head_dim)
    return layout.for_platform(find_target().platform, may_fold=tile is None)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        _checks.as_static_int(name, size, 1)


@dataclasses.dataclass(frozen=True)
class CacheTree(abc.ABC):
    """A step is one `extend`, then a `write` and an `attend` for each layer.

    Every method returns a new cache. Under `jit` with the cache donated, that happens in place.
    """

    keys: Pool
    values: Pool
    k_scale: Array | None
    """`[layers, G]`; real keys are `stored * k_scale`."""
    v_scale: Array | None
    lengths: Array
    """`[B]`, the tokens of each sequence, this step's included."""
    _requested: Array
    """`[B]`, the rows that each sequence brings to this step. They fix the offsets of a packed batch."""
    _granted: Array
    """`[B]`, the same, but 0 for a sequence that was refused."""
    max_len: int = dataclasses.field(metadata={"static": True})

    @abc.abstractmethod
    def _reserve(self, counts: Array, fits: Array) -> tuple[Self, Array]:
        """Makes room for the tokens of each sequence that `fits`, and says which got it."""

    @abc.abstractmethod
    def _release(self, cleared: Array) -> Self:
        """Gives back the room past `lengths`. `cleared` marks the sequences that were freed."""

    @abc.abstractmethod
    def _take(self, sources: Array) -> Self:
        """Makes the storage of sequence `b` that of `sources[b]`. `lengths` is reordered already."""

    @abc.abstractmethod
    def _as_pages(self, pool: Pool) -> tuple[Pool, Array]:
        """`pool` as the paged operators take it, and its page table."""

    @property
    def sequences(self) -> int:
        return self.lengths.shape[-1]

    def extend(self, counts: ArrayLike) -> tuple[Self, Array]:
        """Starts a step, reserving room in every layer for `counts` (a scalar or `[B]`) new tokens.

        Returns the cache and `admitted`, `[B]`. A sequence that does not fit is refused whole: it keeps
        its tokens, its rows in this step's `write` are ignored, and `attend` gives it zeros.
        """
        return _extend(self, self._per_sequence("counts", counts))

    def write(
        self, layer: ArrayLike, k: ArrayLike, v: ArrayLike, *, implementation: Implementation | None = None
    ) -> Self:
        """Stores one layer's keys and values for this step's tokens.

        `k` and `v` are `[B, T, G, D]`, where `T` is at least the largest count, or `[tokens, G, D]` with
        the sequences' rows packed end to end by the counts given to `extend`.
        """
        keys = self._store("k", self.keys, layer, k, self.k_scale, implementation)
        values = self._store("v", self.values, layer, v, self.v_scale, implementation)
        return dataclasses.replace(self, keys=keys, values=values)

    def attend(self, layer: ArrayLike, q: ArrayLike, **options: Any) -> Any:
        """Attends this step's queries, padded or packed like the rows of `write`, to one layer.

        `options` are `paged_attention`'s: `causal`, `scale`, `window`, `soft_cap`, `sinks`, `return_lse`
        and `implementation`.
        """
        (keys, table), (values, _) = self._as_pages(self.keys), self._as_pages(self.values)
        layer = _checks.as_layer(layer, "the cache", keys)
        lengths = jnp.where(self._granted > 0, self.lengths, 0)
        scales = {"k_scale": _of_layer(self.k_scale, layer), "v_scale": _of_layer(self.v_scale, layer)}
        step: dict[str, Any] = {**self._describe_rows("q", q, "q_lengths"), **scales}
        return paged_attention(q, keys, values, table, lengths, layer=layer, **step, **options)

    def append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike | None = None) -> tuple[Self, Array]:
        """`extend`, then `write` for every layer. `k` and `v` are `[layers, B, T, G, D]`.

        `counts` defaults to `T`. Returns the cache and `admitted`.
        """
        keys, values = (_checks.as_floats(name, x, fp8=True) for name, x in (("k", k), ("v", v)))
        layers = self.keys.shape[0]
        for name, x in (("k", keys), ("v", values)):
            if x.ndim != 5 or len(x) != layers:
                raise ValueError(f"{name} has shape {x.shape}; expected [{layers}, B, T, G, D], all layers")
        rows = keys.shape[2]
        counts = self._per_sequence("counts", rows if counts is None else counts)
        cache, admitted = self.extend(_checks.clamp_counts("counts", counts, self.sequences, rows))
        stacked = (jnp.arange(layers), keys, values)
        return lax.scan(lambda cache, row: (cache.write(*row), None), cache, stacked)[0], admitted

    def read(
        self,
        layer: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[Array, Array]:
        """One layer's real keys and values, each `[B, max_len, G, D]` and zero past the lengths."""
        layer = _checks.as_layer(layer, "the cache", self.keys)

        def load(pool: Pool, scale: Array | None) -> Array:
            options: dict[str, Any] = {"max_len": self.max_len, "layer": layer, "dtype": dtype}
            options |= {"scale": _of_layer(scale, layer), "implementation": implementation}
            return paged_cache_load(*self._as_pages(pool), self.lengths, **options)

        return load(self.keys, self.k_scale), load(self.values, self.v_scale)

    def rewind(self, counts: ArrayLike) -> Self:
        """Forgets the last `counts` (a scalar or `[B]`) tokens of each sequence, and ends the step."""
        return _rewind(self, self._per_sequence("counts", counts))

    def free(self, finished: ArrayLike) -> Self:
        """Empties the sequences in `finished`, a boolean `[B]` mask or indices, and ends the step."""
        mask = _checks.as_array("finished", finished)
        if mask.dtype != bool:
            return _free(self, _checks.as_indices("finished", finished))
        if mask.shape not in ((), (self.sequences,)):
            raise ValueError(f"finished has shape {mask.shape} but the cache has {self.sequences} sequences")
        return _free(self, mask)

    def reorder(self, sources: ArrayLike) -> Self:
        """Makes sequence `b` a copy of `sources[b]`, as beam search does, and ends the step.

        A source of -1 leaves a sequence as it is.
        """
        return _reorder(self, self._per_sequence("sources", sources))

    def fork(self, source: ArrayLike, target: ArrayLike) -> Self:
        """Replaces sequence `target` with a copy of `source`, and ends the step.

        Each is an index or an array of them; one source may have many targets. A pair with -1 is skipped.
        """
        sources, targets = _checks.as_indices("source", source), _checks.as_indices("target", target)
        if sources.shape not in ((), targets.shape):
            raise ValueError(f"source has shape {sources.shape} but target has {targets.shape}; they pair up")
        return _fork(self, sources, targets)

    def _per_sequence(self, name: str, x: ArrayLike) -> Array:
        return _checks.as_per_sequence(name, x, self.sequences, f"the cache has {self.sequences} sequences")

    def _describe_rows(self, name: str, rows: ArrayLike, counts_name: str) -> dict[str, Array]:
        """The argument that tells an operator which of `rows` belong to which sequence."""
        shape = _checks.as_array(name, rows).shape
        packed = len(shape) == 3
        if not packed and (len(shape) != 4 or shape[0] != self.sequences):
            expected = f"[{self.sequences}, T, heads, D], or packed [tokens, heads, D]"
            raise ValueError(f"{name} has shape {shape}; expected {expected}")
        if not isinstance(self._granted, jax.core.Tracer):  # Under `jit`, only `checkify` can report this.
            room, needed = (
                (shape[0], sum(self._requested.tolist()))
                if packed
                else (shape[1], max(self._granted.tolist()))
            )
            if room < needed:
                raise ValueError(f"{name} has room for {room} rows, but extend announced {needed}")
        if packed:
            return {"q_offsets": jnp.pad(jnp.cumsum(self._requested), (1, 0))}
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
        layer = _checks.as_layer(layer, "the cache", pool)
        options: dict[str, Any] = self._describe_rows(name, rows, "counts")
        if (shape := _checks.as_array(name, rows).shape)[-2:] != (pool.heads, pool.shape[-1]):
            raise ValueError(
                f"{name} has shape {shape} but the cache has {pool.heads} heads of {pool.shape[-1]}"
            )
        options |= {"scale": _of_layer(scale, layer), "layer": layer, "implementation": implementation}
        return self._put(
            pool, rows, jnp.where(self._granted > 0, self.lengths - self._granted, -1), **options
        )

    def _put(self, pool: Pool, rows: ArrayLike, step: Array, **options: Any) -> Pool:
        return pool.with_data(paged_cache_store(*self._as_pages(pool), rows, step, **options).data)

    def _between_steps(self, lengths: Array) -> Self:
        """With no tokens pending, a stray `write` cannot reach a page that is now shared or given back."""
        idle = {"_requested": jnp.zeros_like(lengths), "_granted": jnp.zeros_like(lengths)}
        return dataclasses.replace(self, lengths=lengths, **idle)  # type: ignore[arg-type]


def _of_layer(scale: Array | None, layer: Any) -> Array | None:
    return None if scale is None else jnp.asarray(scale)[layer]


def _check_sequence_ids(name: str, ids: Array, sequences: int) -> Array:
    """`ids`, with -1 for any that is out of range."""
    ok = (ids >= -1) & (ids < sequences)
    return jnp.where(ok, checked(ids, ok, f"{name} has an index outside [0, {sequences}) that is not -1"), -1)


@jax.jit
def _extend(cache: CacheTree, counts: Array) -> tuple[CacheTree, Array]:
    counts = checked(counts, counts >= 0, "counts has a negative entry")
    counts = jnp.broadcast_to(jnp.maximum(counts, 0), cache.lengths.shape)
    cache, admitted = cache._reserve(counts, counts <= cache.max_len - cache.lengths)
    granted = jnp.where(admitted, counts, 0)
    cache = dataclasses.replace(cache, lengths=cache.lengths + granted, _requested=counts, _granted=granted)
    return cache, admitted


@jax.jit
def _rewind(cache: CacheTree, counts: Array) -> CacheTree:
    counts = checked(counts, (counts >= 0) & (counts <= cache.lengths), "counts is outside [0, length]")
    lengths = cache.lengths - jnp.clip(counts, 0, cache.lengths)
    return cache._between_steps(lengths)._release(jnp.zeros(cache.sequences, bool))


@jax.jit
def _free(cache: CacheTree, finished: Array) -> CacheTree:
    if finished.dtype != bool:
        ids = _check_sequence_ids("finished", finished.ravel(), cache.sequences)
        finished = (jnp.arange(cache.sequences, dtype=jnp.int32)[:, None] == ids[None]).any(1)
    return cache._between_steps(jnp.where(finished, 0, cache.lengths))._release(finished)


@jax.jit
def _reorder(cache: CacheTree, sources: Array) -> CacheTree:
    sources = _check_sequence_ids("sources", sources, cache.sequences)
    sources = jnp.where(sources < 0, jnp.arange(cache.sequences, dtype=jnp.int32), sources)
    return cache._between_steps(cache.lengths[sources])._take(sources)


@jax.jit
def _fork(cache: CacheTree, source: Array, target: Array) -> CacheTree:
    source = _check_sequence_ids("source", jnp.broadcast_to(source, target.shape), cache.sequences)
    target = _check_sequence_ids("target", target, cache.sequences)
    sources = jnp.full(cache.sequences, -1, jnp.int32)
    return _reorder(cache, sources.at[target].max(source, mode="drop", wrap_negative_indices=False))
