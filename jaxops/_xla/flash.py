"""FlashAttention's loop (arXiv:2205.14135) in jnp, for a tile of queries that each see a range of keys.

The keys come in blocks from a `KeySource`: an array for `range_attention`, and pages for `paged_attention`.
Any leading axes are sequences, and a row is one head of one query.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Target
from jaxops._xla.steps import product

State = TypeVar("State")
_NO_KEY = 2**31 - 1


class Block(NamedTuple):
    """A block of keys. Values that no query sees are 0, since a weight of 0 would not remove a NaN."""

    first: Array
    k: Array
    """`[..., G, keys, D]`."""
    v: Array
    visible: Array
    """`[..., queries, keys]`."""

    def masked(self, x: Array, hidden: float) -> Array:
        """`[..., G, rows, keys]`, with `hidden` for the pairs that are not visible."""
        visible = self.visible.repeat(x.shape[-2] // self.visible.shape[-2], -2)
        return jnp.where(visible[..., None, :, :], x, hidden)


class KeySource(Protocol):
    @property
    def block_kv(self) -> int: ...

    def first_of_block(self, key: Array) -> Array:
        """Where the block starts that is fetched for this key."""

    def fetch(self, first: Array, in_range: Array) -> Block:
        """`in_range` is like `Block.visible`, of which the source may hide more."""


def fold_blocks(
    keys: KeySource, start: Array, end: Array, step: Callable[[Block, State], State], state: State
) -> State:
    """Calls `step` until each pair in the ranges, `[..., queries]`, has been visible in one block.

    Each block holds the next key that some query sees, so the gaps between their ranges cost nothing.
    """
    start, end = start[..., None], end[..., None]

    def next_key(position: Array | int) -> Array:
        return jnp.where(end > position, jnp.maximum(start, position), _NO_KEY).min()

    def visit(carry: tuple[Array, State]) -> tuple[Array, State]:
        position, state = carry
        first = keys.first_of_block(position)
        key = first + lax.expand_dims(jnp.arange(keys.block_kv, dtype=jnp.int32), range(start.ndim - 1))
        block = keys.fetch(first, (key >= jnp.maximum(start, position)) & (key < end))
        return next_key(first + keys.block_kv), step(block, state)

    return lax.while_loop(lambda carry: carry[0] != _NO_KEY, visit, (next_key(0), state))[1]


class Queries(NamedTuple):
    q: Array
    """`[..., G, rows, D]`."""
    scale: Array
    """A scalar, or `[G, 1, 1]`."""
    soft_cap: float | None
    target: Target

    def logits(self, block: Block) -> Array:
        products = product("...rd,...sd->...rs", self.q, block.k, self.target)
        return scaled_logits(products, self.scale, self.soft_cap)

    def attend(
        self, keys: KeySource, start: Array, end: Array, sinks: Array, value_dim: int
    ) -> tuple[Array, Array]:
        """Returns the float32 output and the log-sum-exp of each row. `sinks` is `[..., G, rows, 1]`."""

        def step(block: Block, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            running_max, denominator, out = state
            logits = block.masked(self.logits(block), -jnp.inf)
            new_max = jnp.maximum(running_max, logits.max(-1, keepdims=True))
            rescale = jnp.exp(running_max - new_max)
            weights = jnp.exp(logits - new_max)
            denominator = denominator * rescale + weights.sum(-1, keepdims=True)
            weights = weights if block.v.dtype == jnp.float32 else weights.astype(self.q.dtype)
            added = product("...rs,...sd->...rd", weights, block.v, self.target)
            return new_max, denominator, out * rescale + added

        # The sink is the first key. A finite floor keeps the differences defined in a row that has none.
        floor = jnp.maximum(sinks, jnp.finfo(jnp.float32).min)
        state = (floor, jnp.exp(sinks - floor), jnp.zeros((*self.q.shape[:-1], value_dim), jnp.float32))
        running_max, denominator, out = fold_blocks(keys, start, end, step, state)
        sees = (end > 0).repeat(out.shape[-2] // end.shape[-1], -1)[..., None, :, None] & (denominator != 0)
        return jnp.where(sees, out / denominator, 0), (running_max + jnp.log(denominator))[..., 0]
