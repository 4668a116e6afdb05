"""Loops whose cost is proportional to the work that a step has, and not to the arrays that hold it."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.ragged import count_up_to, starts_of
from jaxops._core.sizes import ceil_div
from jaxops._parallel.sharding import variance, vary

Carry = TypeVar("Carry")

# Under `vmap`, a loop whose trip count differs between entries copies its carry on every trip.
_most = jax.custom_batching.custom_vmap(lambda count: count)
_most.def_vmap(lambda _, __, counts: (_most(counts.max(0, initial=0)), False))


def repeat(trips: Array, body: Callable[[Array, Carry], Carry], carry: Carry, inputs: object = None) -> Carry:
    """`lax.fori_loop` from 0. Under `vmap` there may be spare trips, which must change nothing.

    In a `shard_map`, each array of the carry comes to vary as the `inputs` do, by default the whole carry.
    """
    varying = variance((trips, carry if inputs is None else inputs))
    return lax.fori_loop(jnp.int32(0), _most(trips), body, vary(carry, varying))


def is_index(index: Array, count: int) -> Array:
    """bool `[count]`, true at `index` alone."""
    return jnp.arange(count, dtype=jnp.int32) == index


def indices_of(selected: Array) -> Array:
    """The indices at which `selected` is true, in order, and then its length."""
    return jnp.nonzero(selected, size=len(selected), fill_value=len(selected))[0].astype(jnp.int32)


class Items(NamedTuple):
    """Some consecutive items of runs that are laid end to end."""

    number: Array
    """Each item's place among all of them."""
    run: Array
    offset: Array
    """Its place in its run."""
    live: Array
    """False for the padding after the last item."""


def for_items(counts: Array, size: int, body: Callable[[Items, Carry], Carry], carry: Carry) -> Carry:
    """Folds `body` over the items of runs of these `counts`, `size` items at a time."""
    starts = starts_of(counts)
    total = counts.sum(dtype=jnp.int32)

    def take(trip: Array, carry: Carry) -> Carry:
        number = trip * size + jnp.arange(size, dtype=jnp.int32)
        run = count_up_to(starts, number) - 1
        return body(Items(number, run, number - starts[run], number < total), carry)

    return repeat(ceil_div(total, size), take, carry)
