"""Adds further pools and states to a cache, each in the group whose rule of keeping rows it shares."""

import math
from collections.abc import Iterable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._caches import prefixes, storage
from jaxops._caches.groups import Group, Store
from jaxops._caches.page_table import PageTable
from jaxops._caches.requirements import require
from jaxops._caches.state import State
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaling import is_fp8
from jaxops._core.sizes import ceil_div
from jaxops._core.target import find_target
from jaxops._dispatch import checks

_INT32_MAX = np.iinfo(np.int32).max


def as_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; expected a pool's name, as a string")
    return name


def as_optional_name(name: str | None) -> str | None:
    """None stands for the attention's keys."""
    return None if name is None else as_name(name)


def as_layers(layers: Iterable[int] | None, count: int) -> tuple[int, ...]:
    if layers is None:
        return tuple(range(count))
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers is {layers!r}; expected a list of the layers' numbers")
    numbers = sorted(checks.as_static_int("an entry of layers", x) for x in layers)
    if not numbers or len(set(numbers)) < len(numbers) or numbers[0] < 0 or numbers[-1] >= count:
        raise ValueError(f"layers is {numbers}; expected one or more distinct numbers in [0, {count})")
    return tuple(numbers)


def add_pool(
    state: State,
    name: str,
    row: storage.Row,
    layers: tuple[int, ...],
    scaled: bool,
    compression: int,
    window: int | None,
    pages: int | None,
) -> State:
    if scaled and not is_fp8(row.dtype):
        raise ValueError(f"dtype is {row.dtype}, but a scaled pool is fp8; leave out dtype or scaled")
    if compression > 1 and window:
        raise ValueError("compression and window were both given, but a compressed pool never slides")
    page_size, holders = state.tables[0].page_size, _holders(state)
    if window:
        window += 1  # A table's window counts the step's first token too.
        if pages is None:
            pages = storage.default_window_pages(window, holders, state.step.max_len, page_size)
        group = _empty_group(state, "pools", pages, page_size, window=window)
    elif compression > 1:
        if pages is None:
            # The tokens that only one holder has may begin in the middle of a page, and end in another's.
            pages = ceil_div(state.pages, compression) + 2 * holders
            pages = min(pages, holders * ceil_div(state.step.max_len, compression * page_size))
        group = _empty_group(state, "pools", pages, compression * page_size, compression=compression)
    elif pages is not None:
        raise ValueError("pages was given without compression or window; such a pool has its layers' pages")
    else:
        is_sliding = all(state.windows)
        group = state.groups[0] if is_sliding else _empty_group(state, "layers", state.pages, page_size)

    assert group.table is not None
    sizes = (layers, group.table.allocator.pages, page_size)
    scales = storage.Row(jnp.float32, 1, 1, 1, latent=True).store(*sizes).keys if scaled else None
    return _add(state, group, row.store(*sizes).replace(name=name, scales=scales))


def add_state(
    state: State, name: str, shape: Iterable[int], dtype: DTypeLike, layers: tuple[int, ...], by_head: bool
) -> State:
    """A state is the one row of a page that is for all of a sequence's tokens."""
    if not isinstance(shape, Iterable):
        raise TypeError(f"shape is {shape!r}; expected a tuple of sizes")
    sizes = tuple(checks.as_static_int("an entry of shape", x, 1) for x in shape)
    if by_head and not sizes:
        raise ValueError("shape is (), so it has no first axis for by_head")
    dtype = jnp.dtype(dtype)
    if dtype.name not in ("float32", "bfloat16", "float16", "int32"):
        raise TypeError(f"dtype is {dtype}; expected float32, bfloat16, float16 or int32")
    heads, pages = sizes[0] if by_head else 1, _holders(state)
    layout = PageLayout.plain(dtype, 1, math.prod(sizes) // heads)
    if find_target().platform == "cpu":  # No kernel reads a state, so a TPU needs no padding.
        layout = layout.for_platform("cpu")
    store = Store(Pool.zeros(len(layers), pages, heads, layout), None, None, 0, sizes, layers, name)
    return _add(state, _empty_group(state, "states", pages, state.step.max_len + 1), store)


def _holders(state: State) -> int:
    return state.step.sequences + (0 if state.prefixes is None else len(state.prefixes.lengths))


def _empty_group(
    state: State,
    kind: Literal["layers", "pools", "states"],
    pages: int,
    page_tokens: int,
    window: int | None = None,
    compression: int = 1,
) -> Group:
    step = state.step
    if step.max_len + page_tokens > _INT32_MAX:
        raise ValueError(f"max_len and a page's {page_tokens} tokens are too many for 32-bit positions")
    return Group(
        (), PageTable.empty(step.sequences, step.max_len, pages, page_tokens, window), kind, compression
    )


def _rule(group: Group) -> tuple[object, ...]:
    assert group.table is not None
    return group.kind, group.window, group.compression, group.table.allocator.pages


def _add(state: State, wanted: Group, store: Store) -> State:
    """Puts the store in the cache's group that is like `wanted`, or else in that one."""
    if any(x.name == store.name for _, x in state.stores):
        raise ValueError(f"name is {store.name!r}, but the cache has a pool or a state of that name already")
    if _rule(wanted) not in map(_rule, state.groups):
        state = _with_group(state, wanted)
    groups = (x.replace(stores=(*x.stores, store)) if _rule(x) == _rule(wanted) else x for x in state.groups)
    return state.replace(groups=tuple(groups))


def _with_group(state: State, group: Group) -> State:
    """The new table has no pages for what the cache holds already."""
    assert group.table is not None
    message = "the cache holds tokens; add states, and pools with compression or window, to an empty one"
    step, saved = state.step, state.prefixes
    is_empty = require(step.lengths == 0, message, lengths=step.lengths)
    state = state.replace(step=step.fail(~is_empty).end(~is_empty))
    if saved is not None:
        is_empty = require(saved.lengths == 0, message, prefix_lengths=saved.lengths)
        saved = prefixes.with_table(saved, group.table).replace(failed=saved.failed | ~is_empty)
    return state.replace(groups=(*state.groups, group), prefixes=saved)
