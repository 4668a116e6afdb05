"""The allocator of a group's pages: a count of references for each page, and a stack of the free ones.

In any list of pages here, -1 stands for none and is skipped.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxops._caches.node import Node


class Allocator(Node):
    """Its counts are `[1]`, so that a sharding which fits the other arrays fits them too."""

    references: Array
    """`[P]`: how many entries of the page table and of the prefixes hold each page."""
    stack: Array
    """`[P]`, whose first `num_free` are the pages that no entry holds."""
    num_free: Array
    num_blank: Array
    """How many pages at the bottom of the stack are known to be zero."""

    @classmethod
    def empty(cls, pages: int) -> Self:
        return cls(
            references=jnp.zeros(pages, jnp.int32),
            stack=jnp.arange(pages - 1, -1, -1, dtype=jnp.int32),
            num_free=jnp.full(1, pages, jnp.int32),
            num_blank=jnp.full(1, pages, jnp.int32),
        )

    @property
    def pages(self) -> int:
        return self.references.shape[-1]

    def peek(self, depths: Array) -> Array:
        """The free pages that lie so far below the top of the stack."""
        return self.stack[self.num_free[0] - 1 - depths]

    def pop(self, count: Array) -> Self:
        """Takes pages off the stack. The caller gives them their references."""
        num_free = self.num_free - count
        return self.replace(num_free=num_free, num_blank=jnp.minimum(self.num_blank, num_free))

    def let_go(self, pages: Array, distinct: bool = False) -> Self:
        """Takes a reference off each of `pages`, and stacks those that are left with none."""
        references, is_freed = dereference(self.references, pages, distinct)
        place = jnp.where(is_freed, self.num_free[0] + jnp.cumsum(is_freed, dtype=jnp.int32) - 1, self.pages)
        return self.replace(
            references=references,
            stack=self.stack.at[place].set(pages, mode="drop"),
            num_free=self.num_free + is_freed.sum(dtype=jnp.int32),
        )


def add_references(references: Array, pages: Array, count: Array | int = 1) -> Array:
    return references.at[pages].add(count, mode="drop", wrap_negative_indices=False)


def has_references(references: Array, pages: Array, count: int) -> Array:
    return references.at[pages].get(mode="fill", fill_value=-1, wrap_negative_indices=False) == count


def dereference(references: Array, pages: Array, distinct: bool = False) -> tuple[Array, Array]:
    """The counts with one less for each of `pages`, and a mark on each page that is left with none, once."""
    references = add_references(references, pages, -1)
    is_freed = has_references(references, pages, 0)
    if distinct:
        return references, is_freed
    is_repeat = jnp.tril(pages[:, None] == pages[None], -1).any(1)
    return references, is_freed & ~is_repeat
