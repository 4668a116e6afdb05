"""Works through `[B, T]` queries a chunk at a time, so that scratch memory does not grow with them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.sizes import ceil_div, round_up

Carry = TypeVar("Carry")


class Chunk(NamedTuple):
    """The last chunk along an axis moves back to fit, so nothing is padded and a few queries come twice."""

    corner: tuple[Array, Array]
    shape: tuple[int, int]
    fresh: Array
    """Like `shape`: whether no earlier chunk had the query."""

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Chunk":
        return cls((jnp.int32(0), jnp.int32(0)), (shape[0], shape[1]), jnp.ones(shape[:2], bool))

    def queries_of(self, x: Array) -> Array:
        return lax.dynamic_slice(x, self._corner(x), self.shape + x.shape[2:], allow_negative_indices=False)

    def sequences_of(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.corner[0], self.shape[0], allow_negative_indices=False)

    def add_to_sequences(self, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, self.sequences_of(whole) + part, self.corner[0], 0)

    def put(self, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice(whole, part, self._corner(whole), allow_negative_indices=False)

    def _corner(self, x: Array) -> tuple[Array, ...]:
        return self.corner + (jnp.int32(0),) * (x.ndim - 2)


def chunk_shape(whole: tuple[int, ...], most: int, multiple: int = 1) -> tuple[int, int]:
    """Chunks of about `most` queries that overlap little. They cut a sequence at multiples of `multiple`."""
    batch, queries = whole[:2]
    if queries <= max(most, multiple):
        return _even(batch, max(most // queries, 1)), queries
    return 1, min(round_up(_even(queries, max(most // multiple, 1) * multiple), multiple), queries)


def _even(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


def scan_chunks(
    step: Callable[[Carry, Chunk], tuple[Carry, Any]],
    carry: Carry,
    whole: tuple[int, ...],
    shape: tuple[int, int],
) -> tuple[Carry, Any]:
    """Like `lax.scan`, in order. `step`'s results begin with the axes `shape`, and are put together."""
    counts = [ceil_div(n, size) for n, size in zip(whole[:2], shape, strict=True)]

    def chunk_at(i: Array) -> Chunk:
        wanted = [index * size for index, size in zip(jnp.divmod(i, counts[1]), shape, strict=True)]
        b, t = (jnp.minimum(at, n - size) for at, n, size in zip(wanted, whole, shape, strict=False))
        fresh = [
            lax.broadcasted_iota(jnp.int32, shape, axis) + x >= wanted[axis] for axis, x in enumerate((b, t))
        ]
        return Chunk((b, t), shape, fresh[0] & fresh[1])

    if counts == [1, 1]:
        return step(carry, chunk_at(jnp.int32(0)))
    traced_once = jax.jit(lambda carry, i: step(carry, chunk_at(i)), inline=True)

    def put(i: Array, state: tuple[Carry, Any]) -> tuple[Carry, Any]:
        carry, parts = traced_once(state[0], i)
        return carry, jax.tree.map(chunk_at(i).put, state[1], parts)

    parts = traced_once.eval_shape(carry, jnp.int32(0))[1]
    results = jax.tree.map(lambda x: lax.empty(whole[:2] + x.shape[2:], x.dtype), parts)
    return lax.fori_loop(jnp.int32(0), jnp.int32(counts[0] * counts[1]), put, (carry, results))


def map_chunks(fn: Callable[[Chunk], Any], whole: tuple[int, ...], shape: tuple[int, int]) -> Any:
    return scan_chunks(lambda _, chunk: (None, fn(chunk)), None, whole, shape)[1]
