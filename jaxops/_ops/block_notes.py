"""Remembers which arrays stand for blocks, so that a loss can refuse to take them for single keys.

Indices of blocks look like indices of keys. A note lasts as long as its array, and only ever causes an error.
An array that has passed through any other operation has none.
"""

import weakref
from typing import NamedTuple

from jax import Array

from jaxops._core.sizes import ceil_div


class Blocks(NamedTuple):
    operator: str
    size: int
    entries: int
    """The length of a list."""
    pooled_rows: int | None = None
    """An indexer's compressed keys are blocks only to an attention over the tokens that they stand for."""

    def are_taken_for_keys(self, entries: int, queries: int, keys: int) -> bool:
        """A longer list than the noted one may well hold the keys of its blocks."""
        return 0 < entries <= self.entries and self._stand_for_several(queries, keys)

    def _stand_for_several(self, queries: int, keys: int) -> bool:
        rows = self.pooled_rows
        if rows is None:
            return True
        # DeepSeek-V4 attends to the compressed keys themselves, and may have the tokens after them.
        return keys not in (rows, rows + queries) and rows in (keys // self.size, ceil_div(keys, self.size))


_notes: dict[int, Blocks] = {}  # By an array's `id`.


def note(blocks: Blocks, *arrays: object) -> None:
    for x in arrays:
        if blocks.size > 1 and isinstance(x, Array):
            if id(x) not in _notes:
                weakref.finalize(x, _notes.pop, id(x), None)
            _notes[id(x)] = blocks


def check_single_keys(entries: int, queries: int, keys: int, **arrays: object) -> None:
    for name, x in arrays.items():
        if (blocks := _notes.get(id(x))) and blocks.are_taken_for_keys(entries, queries, keys):
            raise ValueError(
                f"{name} belongs to a {blocks.operator} over blocks of {blocks.size}, but the loss would "
                f"take its indices for single keys; pass block_size={blocks.size} and the attention's masks"
            )
