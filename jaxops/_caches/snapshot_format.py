"""The entries of a snapshot, and the checks of one against a cache. See docs/contributing/formats.md."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._caches import sliding
from jaxops._caches.requirements import require
from jaxops._caches.state import CacheState, Part
from jaxops._caches.tokens import bits_type
from jaxops._dispatch import checks
from jaxops._parallel.sharding import is_concrete, variance

FORMAT = 1


def entry_name(name: str, part: Part) -> str:
    """NumPy's files cannot hold bfloat16 or fp8, so tokens are saved as bits, and the name has their type."""
    return f"{name}.{part.pool.dtype.name}"


class Span(NamedTuple):
    """The positions that a snapshot covers: up to `length`, and in window layers from `window_start`."""

    length: Any
    window_start: Any

    def start(self, part: Part) -> Any:
        return self.window_start if part.slides else 0


def most_saved(cache: CacheState, part: Part, max_len: int) -> int:
    """The rows of a pool's entry, in a snapshot with room for `max_len` tokens."""
    return min(max_len, cache._widest_window) if part.slides else max_len


def describe_model(cache: CacheState) -> dict[str, Any]:
    """The entries that a cache must share with a snapshot to restore it."""
    ones = np.ones((cache.layers, cache.keys.heads), np.float32)
    return {
        "windows": np.array([window or 0 for window in cache.windows or [None] * cache.layers], np.int32),
        "latent": np.array(cache.values if isinstance(cache.values, int) else 0, np.int32),
        "k_scale": ones if cache.k_scale is None else cache.k_scale,
        "v_scale": ones if cache.v_scale is None else cache.v_scale,
    }


def open_for(cache: CacheState, snapshot: Any) -> tuple[dict[str, Any], Span, Array]:
    """The tokens by pool, their span, and whether the entries that are traced passed their checks."""
    if not isinstance(snapshot, Mapping):
        raise TypeError(f"snapshot is a {type(snapshot).__name__}; expected the dict that snapshot returns")
    snapshot = _read_entries(snapshot)
    version = _entry(snapshot, "format", np.int32, 0)
    message = f"the snapshot's format is not {FORMAT}, the only one that this version of jaxops reads"
    verdicts = [require(version == FORMAT, message, format=version)]

    model = describe_model(cache)
    given = {name: _entry(snapshot, name, x.dtype, x.ndim) for name, x in model.items()}
    _check_size("layers", len(given["windows"]), cache.layers)
    _check_size("kv_heads", given["k_scale"].shape[1], cache.keys.heads)
    for name, expected in model.items():
        _check_size(f"the shape of {name}", given[name].shape, expected.shape)
        message = f"the snapshot is of another model: its {name} differs from the cache's"
        known = {"the snapshot's": given[name], "the cache's": expected}
        verdicts.append(require((given[name] == expected).all(), message, **known))

    span = Span(*(_entry(snapshot, name, np.int32, 0) for name in Span._fields))
    message = (
        "the snapshot's length is negative: it is damaged, or of a sequence that had failed or did not exist"
    )
    verdicts.append(require(span.length >= 0, message))
    latest = sliding.first_needed(span.length, cache._widest_window) if cache.windows else 0
    has_window = (span.window_start >= 0) & (span.window_start <= latest)
    verdicts.append(require(has_window, "the snapshot is damaged: its window_start does not fit its length"))
    parts = cache._parts()
    _check_names(set(snapshot) - {"format", *Span._fields, *model}, parts)
    tokens = {name: _tokens(snapshot, name, part) for name, part in parts.items()}
    for name, part in parts.items():
        verdicts += _check_rows(name, part, tokens[name], span)
    return tokens, span, _all_agree(cache, [x for x in verdicts if not is_concrete(x)])


def _read_entries(snapshot: Mapping[str, Any]) -> dict[str, Any]:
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


def _check_rows(name: str, part: Part, rows: Any, span: Span) -> list[Array]:
    """The rows must cover the span, and be zero past it. Otherwise tokens would be cut off or shifted."""
    count = span.length - span.start(part)
    known = span._asdict() if part.slides else {"length": span.length}
    bounds = " and ".join(known)
    too_few = (
        f"the snapshot has fewer rows of {name} than it needs for its {bounds}: it is damaged, "
        "or was taken with too small a max_len"
    )
    too_many = f"the snapshot is damaged: {name} has more tokens than fit its {bounds}"
    is_past = np.arange(rows.shape[1], dtype=np.int32) >= count
    return [
        require(count <= rows.shape[1], too_few, **known),
        require(~(is_past & rows.any((0, 2, 3))).any(), too_many, **known),
    ]


def _all_agree(cache: CacheState, verdicts: list[Array]) -> Array:
    """In a `shard_map`, the devices that divide the heads each check their own, and must decide as one."""
    if not verdicts:
        return jnp.bool_(True)
    is_valid = functools.reduce(jnp.logical_and, verdicts)
    by_head = variance(is_valid) & (variance(cache.keys) - variance(cache.lengths))
    return lax.pmin(jnp.int32(is_valid), tuple(sorted(by_head, key=str))) > 0 if by_head else is_valid


def _entry(snapshot: Mapping[str, Any], name: str, dtype: Any, rank: int) -> Any:
    if name not in snapshot:
        raise ValueError(f"the snapshot is damaged: it has no entry {name!r}")
    x = checks.as_given(f"the snapshot's {name}", snapshot[name])
    if x.dtype != dtype or x.ndim != rank:
        expected = f"{np.dtype(dtype)} with {rank} axes"
        raise ValueError(
            f"the snapshot is damaged: {name!r} is {x.dtype}{list(x.shape)}; expected {expected}"
        )
    return x


def _check_size(name: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise ValueError(f"the snapshot is of another model: {name} is {found}, but {expected} in the cache")


def _check_names(entries: set[str], parts: dict[str, Part]) -> None:
    found = {name: dtype for name, _, dtype in (str(entry).rpartition(".") for entry in entries)}
    for name, part in parts.items():
        if name not in found:
            raise ValueError(f"the snapshot is damaged or of another model: it has no entry for {name}")
        _check_size(f"the dtype of {name}", found[name], part.pool.dtype.name)
    if unknown := entries - {entry_name(name, part) for name, part in parts.items()}:
        names = sorted(map(str, unknown))
        raise ValueError(f"the snapshot is damaged or of another model: the cache has no pool for {names}")


def _tokens(snapshot: Mapping[str, Any], name: str, part: Part) -> Any:
    pool = part.pool
    x = _entry(snapshot, entry_name(name, part), bits_type(pool.dtype), 4)
    _check_size(f"the number of layers of {name}", len(x), len(pool.data))
    _check_size(f"the number of heads of {name}", x.shape[2], pool.heads)
    _check_size(f"the head_dim of {name}", x.shape[3], pool.layout.head_dim)
    return x
