"""The methods and attributes that `KVCache` and `PagedKVCache` share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import appending, bookkeeping, drafts, layers, placement, snapshots, step_rows
from jaxops._caches.appending import LayerRows
from jaxops._caches.further import as_optional_name
from jaxops._caches.placement import MeshAxes
from jaxops._caches.requirements import as_scalar
from jaxops._caches.state import State
from jaxops._core.pool import Pool
from jaxops._dispatch import checks
from jaxops._dispatch.export import refuses_symbolic_sizes
from jaxops._dispatch.tuning import Implementation

Rows = TypeVar("Rows")


@dataclasses.dataclass(frozen=True, repr=False)
class Cache:
    """Whatever the order of calls, each of a sequence's rows holds what was written for it, or zeros."""

    _state: State

    @property
    def lengths(self) -> Array:
        """int32 `[B]`: the tokens of each sequence, this step's included."""
        return self._state.step.lengths

    @property
    def failed(self) -> Array:
        """bool `[B]`: whether a call under `jit` had a bad value for a sequence.

        A failed sequence is empty. `attend` gives it NaN and `extend` refuses it, until it is freed or
        replaced.
        """
        return self._state.step.failed

    @property
    def rewindable(self) -> Array:
        """int32 `[B]`: how many tokens each sequence can go back. A window limits it, and a state to 0."""
        return self._state.rewindable

    @property
    def sequences(self) -> int:
        """`B`, how many sequences the cache holds."""
        return self._state.step.sequences

    @property
    def layers(self) -> int:
        """How many layers the cache holds."""
        return self._state.layers

    @property
    def max_len(self) -> int:
        """The most tokens that a sequence may have."""
        return self._state.step.max_len

    @property
    def windows(self) -> tuple[int | None, ...] | None:
        """Each layer's window, with None for a full layer; or None, if no layer has one."""
        return self._state.windows if any(self._state.windows) else None

    @property
    def nbytes(self) -> int:
        """The memory that the cache takes."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    @property
    def keys(self) -> Pool:
        """The storage of the keys, which the operators take with `layer=`.

        A `PagedKVCache`'s goes to the paged operators, and a `KVCache`'s to `kv_cache_update` and
        `kv_cache_shift`. If the layers differ, this holds only the first full one and those like it.
        """
        return self._state.main_store.keys

    @property
    def values(self) -> Pool | int:
        """The storage of the values, like `keys`. In a latent cache it is the int `v_head_dim`."""
        store = self._state.main_store
        return store.value_dim if store.values is None else store.values

    @property
    def k_scale(self) -> Array | None:
        """float32 `[layers, G]`, or None for ones. The real keys are `stored * k_scale`."""
        return self._state.k_scale

    @property
    def v_scale(self) -> Array | None:
        """The same as `k_scale`, for the values."""
        return self._state.v_scale

    def __repr__(self) -> str:
        if getattr(self.keys.data, "ndim", 0) < 5:  # Such as a tree of partition specs.
            return f"{type(self).__name__}(keys={self.keys.data}, lengths={self.lengths}, ...)"
        heads = f"kv_heads={self.keys.data.shape[-3]}, head_dim={self.keys.layout.head_dim}"
        sizes = f"layers={self.layers}, max_len={self.max_len}, {heads}"
        return f"{type(self).__name__}({sizes}, dtype={self.keys.dtype}, lengths={self.lengths})"

    @refuses_symbolic_sizes
    def extend(self, counts: ArrayLike, *, priority: ArrayLike | None = None) -> tuple[Self, Array]:
        """Starts a step, and reserves rows of zeros for its tokens in every layer.

        A sequence that finds no room is refused whole: it keeps its tokens, its rows in this step's `write`
        are ignored, and `attend` gives it zeros.

        Args:
            counts: A scalar or `[B]`, the new tokens of each sequence.
            priority: `[B]` numbers or bools. The highest is served first, and ties in order, as by default.

        Returns:
            The cache, and bool `[B]` that says which sequences were admitted.
        """
        counts = self._per_sequence("counts", counts)
        state, admitted = bookkeeping.extend(self._state, counts, self._as_priority(priority))
        return type(self)(state), admitted

    @refuses_symbolic_sizes
    def admits(self, counts: ArrayLike, *, priority: ArrayLike | None = None) -> Array:
        """Says which sequences `extend` would admit, and changes nothing.

        Args:
            counts: Those of `extend`.
            priority: That of `extend`.
        """
        return bookkeeping.admits(
            self._state, self._per_sequence("counts", counts), self._as_priority(priority)
        )

    @refuses_symbolic_sizes
    def positions(self, shape: tuple[int, ...], *, tree_mask: ArrayLike | None = None) -> Array:
        """Says where this step's rows stand in their sequences, as a rotary embedding needs.

        Args:
            shape: `(B, T)`, or `(tokens,)` for packed rows.
            tree_mask: That of `attend`. A row then stands at the step's start plus its depth in the tree.

        Returns:
            int32 of that shape, with -1 for padding and for a sequence that was refused or has failed.
        """
        return step_rows.positions(self._state.step, shape, tree_mask)

    @refuses_symbolic_sizes
    def write(
        self,
        layer: ArrayLike,
        k: ArrayLike,
        v: ArrayLike | None = None,
        *,
        implementation: Implementation | None = None,
    ) -> Self:
        """Stores one layer's keys and values for this step's tokens.

        Args:
            layer: The layer's number. It may be traced, and is then any layer whose shape fits the rows.
            k: `[B, T, G, D]`, where `T` is at least the largest count, or `[tokens, G, D]`, packed end to end
                by the counts given to `extend`. Under `jit`, a sequence that lacks a row fails.
            v: The values, like `k`. A latent cache takes none.
            implementation: That of `paged_cache_store`.
        """
        return type(self)(layers.write(self._state, None, layer, self._keys_and_values(k, v), implementation))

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
        self,
        layer: ArrayLike,
        q: ArrayLike,
        *,
        indices: ArrayLike | None = None,
        pool: str | None = None,
        **options: Any,
    ) -> Array | tuple[Array, Array]:
        """Attends this step's queries to one layer, within that layer's window.

        Args:
            layer: The layer's number. It may be traced.
            q: `[B, T, H, D]` or packed `[tokens, H, D]`, like the rows of `write`.
            indices: `[B, T, K]` or `[tokens, K]`, the only positions that each query attends to, as `select`
                gives them. An axis `G` before `K` gives each key head a list. A window ends at its query.
            pool: A further pool, whose rows are then the keys and the values, outside the layer's window. If
                it has `compression=r`, a query at `p` sees the entries `j < (p + 1) // r`.
            **options: Those of `paged_attention`, or with `indices` of `paged_sparse_attention`, such as
                `scale`, `soft_cap`, `sinks`, `window`, `tree_mask`, `return_lse` and `implementation`.

        Returns:
            What that operator returns. The rows of a failed sequence are NaN. Under `jit`, so are those of a
                sequence with too few rows in `q`, and those of the whole step if the layer does not exist.
        """
        return layers.attend(self._state, as_optional_name(pool), layer, q, indices, options)

    @refuses_symbolic_sizes
    def append(
        self,
        k: LayerRows,
        v: LayerRows | None = None,
        counts: ArrayLike | None = None,
        *,
        pools: Mapping[str, ArrayLike] | None = None,
    ) -> tuple[Self, Array]:
        """Does `extend`, and then writes every layer and pool.

        Args:
            k: `[layers, B, T, G, D]`. If the layers differ, a list with each one's rows, or None for no keys.
            v: The values, like `k`. A latent cache takes none.
            counts: A scalar or `[B]`, the new tokens of each sequence, by default `T`.
            pools: `[layers, B, T, heads, D]` for each pool from `with_pool`, by name, with only its own
                layers. A compressed pool's rows are each sequence's new entries. States are not written.

        Returns:
            The cache, and bool `[B]` that says which sequences were admitted.
        """
        batches, rows = appending.as_batches(self._state, self._keys_and_values(k, v), pools)
        counts = self._per_sequence("counts", rows if counts is None else counts)
        state, admitted = bookkeeping.extend(self._state, counts, rows=rows)
        return type(self)(appending.write(state, batches)), admitted

    def read(
        self,
        layer: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[Array, Array]:
        """Copies one layer's keys and values out, with their scales applied.

        Args:
            layer: The layer's number. It may be traced.
            dtype: The results' type: by default the cache's own, or float32 where there is a scale.
            implementation: That of `paged_cache_load`.

        Returns:
            Two `[B, max_len, G, D]` arrays, zero past the lengths and where a window has given pages back.
        """
        return layers.read(self._state, layer, dtype, implementation)

    def rewind(self, counts: ArrayLike) -> Self:
        """Forgets each sequence's last tokens. A sequence that loses any ends its step.

        Args:
            counts: A scalar or `[B]`, at most `rewindable`.
        """
        return type(self)(bookkeeping.rewind(self._state, self._per_sequence("counts", counts))[0])

    @refuses_symbolic_sizes
    def keep(self, rows: ArrayLike) -> Self:
        """Forgets all but some of this step's rows, such as a tree's accepted path, and ends the step.

        Args:
            rows: `[B, n]`, each sequence's own row numbers, ascending and padded with -1. They move together
                in every layer and pool. A sequence that has no rows in this step is left as it is. A row may
                not move into a whole group of a compressed pool, and with a state none may be left out.
        """
        kept = checks.as_indices("rows", rows)
        if kept.ndim != 2 or len(kept) != self.sequences:
            raise ValueError(f"rows has shape {kept.shape}; expected [{self.sequences}, n], padded with -1")
        return type(self)(drafts.keep(self._state, kept)[0])

    def free(self, finished: ArrayLike) -> Self:
        """Empties some sequences, ends their step and clears their mark in `failed`.

        Args:
            finished: A bool `[B]` mask, or distinct indices, of which -1 is skipped.
        """
        chosen = checks.as_given("finished", finished)
        if chosen.dtype != bool:
            chosen = checks.as_indices("finished", finished)
        elif chosen.shape not in ((), (self.sequences,)):
            raise ValueError(
                f"finished has shape {chosen.shape} but the cache has {self.sequences} sequences"
            )
        return type(self)(bookkeeping.free(self._state, chosen)[0])

    def fork(self, source: ArrayLike, target: ArrayLike) -> Self:
        """Replaces a sequence with a copy of another, and ends the step of both.

        Args:
            source: The sequence to copy, or an array with one for each target.
            target: The sequence to replace, or an array of them. A pair with -1 is skipped.
        """
        sources = checks.as_indices("source", source)
        targets = checks.as_indices("target", target)
        if sources.shape not in ((), targets.shape):
            raise ValueError(f"source has shape {sources.shape} but target has {targets.shape}; they pair up")
        return type(self)(bookkeeping.fork(self._state, sources, targets)[0])

    def reorder(self, sources: ArrayLike) -> Self:
        """Forks all sequences at once, as beam search does.

        Args:
            sources: `[B]`. Sequence `b` becomes a copy of `sources[b]`, or stays as it is if that is -1.
        """
        return type(self)(bookkeeping.reorder(self._state, self._per_sequence("sources", sources))[0])

    def snapshot(self, sequence: ArrayLike, *, max_len: int | None = None) -> dict[str, Any]:
        """Copies out all that one sequence holds, in a format that any cache of the same model can `restore`.

        Args:
            sequence: The sequence. A failed one raises; under `jit`, `restore` refuses its snapshot.
            max_len: How many tokens the arrays have room for, by default the sequence's. `jit` needs it.

        Returns:
            Arrays by name. Outside `jit` they are NumPy's, for `np.savez` or `safetensors.numpy.save_file`.
        """
        return snapshots.snapshot(self._state, as_scalar("sequence", sequence), max_len)

    def restore(self, sequence: ArrayLike, snapshot: Mapping[str, ArrayLike]) -> tuple[Self, Array]:
        """Replaces a sequence with a snapshot, and ends its step.

        Args:
            sequence: The sequence.
            snapshot: What `snapshot` gave, or a file of it that `np.load` has opened. One that is damaged or
                is another model's raises. Under `jit`, one that differs only in its values is not admitted.

        Returns:
            The cache, and whether the snapshot was admitted. If there is no room, nothing changes.
        """
        state, admitted = snapshots.restore(self._state, as_scalar("sequence", sequence), snapshot)
        return type(self)(state), admitted

    def with_storage(self, *, keys: Pool | None = None, values: Pool | None = None) -> Self:
        """Puts back the storage that an operator has written. Write only where `extend` has reserved room.

        Args:
            keys: What the operator returned for this cache's `keys`.
            values: The same for `values`.
        """
        store = self._state.main_store
        given = {name: x for name, x in [("keys", keys), ("values", values)] if x is not None}
        for name, x in given.items():
            if jax.tree.map(jnp.shape, x) != jax.tree.map(jnp.shape, getattr(store, name)):
                raise ValueError(f"{name} is not what an operator returns for this cache's {name}")
        return type(self)(self._state.with_store(store.replace(**given)))

    def partition_specs(
        self, *, heads: MeshAxes = None, sequences: MeshAxes = None, positions: MeshAxes = None
    ) -> Self:
        """Says how a mesh divides the cache. Under `jax.set_mesh`, an uneven division raises with the fix.

        Args:
            heads: The mesh axis, or axes, that divide the key heads. Storage with one head is replicated.
            sequences: Those that divide the sequences of a `KVCache`.
            positions: Those that divide each sequence's tokens, in a `PagedKVCache`. Each device holds an
                equal part of every page, so their number must divide `page_size`. States are replicated.

        Returns:
            The same pytree with a `jax.P` for each array, for `jax.device_put`, `jit` or `shard_map`. Inside
                a `shard_map` over the axes of `positions`, the cache's methods raise.
        """
        return type(self)(placement.partition_specs(self._state, heads, sequences, positions))

    def _per_sequence(self, name: str, x: ArrayLike) -> Array:
        return checks.as_per_sequence(name, x, self.sequences, f"the cache has {self.sequences} sequences")

    def _as_priority(self, priority: ArrayLike | None) -> Array | None:
        if priority is None:
            return None
        given = checks.as_given("priority", priority)
        if jnp.iscomplexobj(given) or given.shape != (self.sequences,):
            expected = f"one real number for each of the {self.sequences} sequences"
            raise ValueError(f"priority is {given.dtype}{list(given.shape)}; expected {expected}")
        if isinstance(given, np.ndarray):  # 64-bit values, such as times of arrival, would tie in 32 bits.
            ranks = np.unique(given, return_inverse=True)[1]
            given = np.where(np.isnan(given), np.nan, ranks).astype(np.float32)
        return given

    def _keys_and_values(self, k: Rows, v: Rows | None) -> dict[str, Rows]:
        is_latent = isinstance(self.values, int)
        if is_latent and v is not None:
            raise ValueError(f"v was given, but the cache is latent: its values are k[..., :{self.values}]")
        if not is_latent and v is None:
            raise ValueError("v is missing; only a cache created with latent=True stores keys alone")
        return {"k": k} if v is None else {"k": k, "v": v}
