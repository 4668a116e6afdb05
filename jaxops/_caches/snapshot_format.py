"""The entries of a snapshot, and the checks of one against a cache. See docs/contributing/formats.md."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches.groups import Group
from jaxops._caches.page_table import first_needed
from jaxops._caches.requirements import require
from jaxops._caches.state import State
from jaxops._caches.tokens import bits_type
from jaxops._core.pool import Pool
from jaxops._core.scaled_rows import ScaledLayout
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete, variance

FORMAT = 1

Snapshot = Mapping[str, ArrayLike]


class Part(NamedTuple):
    """One pool of a cache, with its name in a snapshot."""

    name: str
    group: Group
    pool: Pool

    @property
    def entry(self) -> str:
        """NumPy's files cannot hold bfloat16 or fp8, so tokens are saved as bits, under their type's name."""
        return f"{self.name}.{self.pool.dtype.name}"

    def most_rows(self, max_len: int) -> int:
        """The rows of its entry, in a snapshot with room for `max_len` tokens."""
        return self.group.rows_for(min(max_len, self.group.window or max_len))


def parts_of(state: State) -> list[Part]:
    """One for each of `state.pools`."""
    parts = []
    for group, store in state.stores:
        names = ["window_keys", "window_values"] if group.window else ["keys", "values"]
        if group.kind == "states":
            names = [f"states.{store.name}"]
        elif store.name is not None:
            names = [f"pools.{store.name}", f"pool_scales.{store.name}"]
        elif store is not group.stores[0]:
            names = [f"{name}.{store.layers[0]}" for name in names]
        parts += [Part(name, group, pool) for name, pool in zip(names, store.pools, strict=False)]
    return parts


class Span(NamedTuple):
    """The positions that a snapshot covers: up to `length`, and in window layers from `window_start`."""

    length: Array
    window_start: Array
    rewindable: Array | None
    """How many more tokens than its window each window pool has, 0 or 1. None if there is no such pool."""

    @property
    def entries(self) -> dict[str, Array]:
        return {name: x for name, x in self._asdict().items() if x is not None}

    def start(self, group: Group) -> Array:
        if group.pool_window and self.rewindable is not None:
            return first_needed(self.length - self.rewindable, group.window)
        return self.window_start if group.window else 0 * self.window_start

    def rows(self, group: Group) -> Array:
        return group.rows_for(self.length - self.start(group))


def has_window_pools(state: State) -> bool:
    return any(group.pool_window for group in state.groups)


def describe_model(state: State) -> dict[str, Array | np.ndarray]:
    """The entries that a cache must share with a snapshot to restore it."""
    store = state.main_store
    ones = np.ones((state.layers, state.scale_heads), np.float32)
    return {
        "windows": np.array([window or 0 for window in state.windows], np.int32),
        "latent": np.array(store.value_dim if store.values is None else 0, np.int32),
        "k_scale": ones if state.k_scale is None else state.k_scale,
        "v_scale": ones if state.v_scale is None else state.v_scale,
    } | {name: np.array(sizes, np.int32) for name, sizes in _describe_storage(state).items()}


def _describe_storage(state: State) -> dict[str, object]:
    """Only what differs from like layers that each have every pool, with a row for each token."""
    found: dict[str, object] = {}
    shapes = {layer: (*x.shape, x.value_dim) for x in state.attention_stores for layer in x.layers}
    if len(shapes) < state.layers or len(set(shapes.values())) > 1:
        found["layer_shapes"] = [shapes.get(layer, (0, 0, 0)) for layer in range(state.layers)]
    if isinstance(layout := state.main_store.keys.layout, ScaledLayout):
        found |= {"scale_block": layout.scale_block, "wide_channels": layout.wide_channels}
    for name, (group, store) in state.further_pools.items():
        if len(store.layers) < state.layers:
            found[f"pool_layers.{name}"] = store.layers
        if group.compression > 1:
            found[f"pool_compression.{name}"] = group.compression
        if group.pool_window:
            found[f"pool_window.{name}"] = group.pool_window
    for name, (_, store) in state.states.items():
        found |= {f"state_layers.{name}": store.layers, f"state_shape.{name}": store.shape}
    return found


def open_for(state: State, snapshot: Snapshot) -> tuple[list[Array], Span, Array]:
    """The tokens of each pool, their span, and whether the entries that are traced passed their checks."""
    if not isinstance(snapshot, Mapping):
        raise TypeError(f"snapshot is a {type(snapshot).__name__}; expected the dict that snapshot returns")
    snapshot = _read_entries(snapshot)
    version = _entry(snapshot, "format", np.int32, 0)
    message = f"the snapshot's format is not {FORMAT}, the only one that this version of jaxops reads"
    verdicts = [require(version == FORMAT, message, format=version)]

    model = describe_model(state)
    if missing := sorted(set(_describe_storage(state)) - set(snapshot)):
        raise ValueError(f"the snapshot is damaged or of another model: it has no entry {missing[0]!r}")
    if "scale_block" in snapshot and "scale_block" not in model:
        raise ValueError("the snapshot is of another model: it has a scale_block, but the cache has none")
    given = {name: _entry(snapshot, name, x.dtype, x.ndim) for name, x in model.items()}
    _check_size("layers", len(given["windows"]), state.layers)
    _check_size("kv_heads", given["k_scale"].shape[1], state.scale_heads)
    for name, expected in model.items():
        _check_size(f"the shape of {name}", given[name].shape, expected.shape)
        message = f"the snapshot is of another model: its {name} differs from the cache's"
        known = {"the snapshot's": given[name], "the cache's": expected}
        verdicts.append(require((given[name] == expected).all(), message, **known))

    length, window_start = (_entry(snapshot, name, np.int32, 0) for name in ("length", "window_start"))
    rewindable = _entry(snapshot, "rewindable", np.int32, 0) if has_window_pools(state) else None
    span = Span(length, window_start, rewindable)
    if rewindable is not None:
        is_bit = (rewindable == 0) | (rewindable == 1)
        verdicts.append(require(is_bit, "the snapshot is damaged: its rewindable is neither 0 nor 1"))
    message = (
        "the snapshot's length is negative: it is damaged, or of a sequence that had failed or did not exist"
    )
    verdicts.append(require(span.length >= 0, message))
    latest = first_needed(span.length, state.widest_window) if state.widest_window else 0
    has_window = (span.window_start >= 0) & (span.window_start <= latest)
    verdicts.append(require(has_window, "the snapshot is damaged: its window_start does not fit its length"))
    parts = parts_of(state)
    _check_names(set(snapshot) - {"format", *span.entries, *model}, parts)
    tokens = [_tokens(snapshot, part) for part in parts]
    for part, rows in zip(parts, tokens, strict=True):
        verdicts += _check_rows(part, rows, span)
    return tokens, span, _all_agree(state, [x for x in verdicts if not is_concrete(x)])


def _read_entries(snapshot: Snapshot) -> Snapshot:
    """An open file reads an entry when it is asked for, and only then finds that it is damaged."""
    entries = {}
    for name in snapshot:
        try:
            entries[name] = snapshot[name]
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy's parser of headers each have their own.
            raise ValueError(
                f"the snapshot is damaged: its entry {name!r} cannot be read: {error}"
            ) from error
    # NumPy stops short of an entry's checksum if its header is damaged, and may then give shifted numbers.
    if isinstance(snapshot, np.lib.npyio.NpzFile) and snapshot.zip and (member := snapshot.zip.testzip()):
        raise ValueError(f"the snapshot is damaged: its entry {member.removesuffix('.npy')!r} has changed")
    return entries


def _check_rows(part: Part, rows: Array, span: Span) -> list[Array]:
    """The rows must cover the span, and be zero past it. Otherwise tokens would be cut off or shifted."""
    count = span.rows(part.group)
    known = span.entries if part.group.window else {"length": span.length}
    bounds = " and ".join(known)
    too_few = (
        f"the snapshot has fewer rows of {part.name} than it needs for its {bounds}: it is damaged, "
        "or was taken with too small a max_len"
    )
    too_many = f"the snapshot is damaged: {part.name} has more tokens than fit its {bounds}"
    is_past = count <= np.arange(rows.shape[1], dtype=np.int32)
    return [
        require(count <= rows.shape[1], too_few, **known),
        require(~(is_past & rows.any((0, 2, 3))).any(), too_many, **known),
    ]


def _all_agree(state: State, verdicts: list[Array]) -> Array:
    """In a `shard_map`, the devices that divide the heads each check their own, and must decide as one."""
    if not verdicts:
        return jnp.bool_(True)
    is_valid = functools.reduce(jnp.logical_and, verdicts)
    by_head = variance(is_valid) & (variance(state.main_store) - variance(state.step.lengths))
    return lax.pmin(jnp.int32(is_valid), tuple(sorted(by_head, key=str))) > 0 if by_head else is_valid


def _entry(snapshot: Snapshot, name: str, dtype: DTypeLike, rank: int) -> Array:
    if name not in snapshot:
        raise ValueError(f"the snapshot is damaged: it has no entry {name!r}")
    x = checks.as_given(f"the snapshot's {name}", snapshot[name])
    if x.dtype != dtype or x.ndim != rank:
        expected = f"{np.dtype(dtype)} with {rank} axes"
        raise ValueError(
            f"the snapshot is damaged: {name!r} is {x.dtype}{list(x.shape)}; expected {expected}"
        )
    return x


def _check_size(name: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"the snapshot is of another model: {name} is {found}, but {expected} in the cache")


def _check_names(entries: set[str], parts: list[Part]) -> None:
    found = {name: dtype for name, _, dtype in (str(entry).rpartition(".") for entry in entries)}
    for name, _, pool in parts:
        if name not in found:
            raise ValueError(f"the snapshot is damaged or of another model: it has no entry for {name}")
        _check_size(f"the dtype of {name}", found[name], pool.dtype.name)
    if unknown := entries - {part.entry for part in parts}:
        names = sorted(map(str, unknown))
        raise ValueError(f"the snapshot is damaged or of another model: the cache has no pool for {names}")


def _tokens(snapshot: Snapshot, part: Part) -> Array:
    name, _, pool = part
    x = _entry(snapshot, part.entry, bits_type(pool.dtype), 4)
    _check_size(f"the number of layers of {name}", len(x), len(pool.data))
    _check_size(f"the number of heads of {name}", x.shape[2], pool.heads)
    _check_size(f"the head_dim of {name}", x.shape[3], pool.layout.raw.head_dim)
    return x
