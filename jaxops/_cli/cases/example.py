"""A small call whose axes have names, so that a suite can map it, shard it or make it larger."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Labelled:
    """An array of small whole numbers times `unit`, so that sums in any order agree.

    Each letter of `axes` is one axis: B sequences, T queries, H heads, G key heads, D channels, S keys,
    K slots, L layers, P pages, p a page's tokens, N a sequence's pages, or 1.
    """

    axes: str
    low: int = -2
    high: int = 3
    dtype: type = np.float32
    unit: float = 1
    distinct: bool = False


def ints(axes: str, low: int, high: int, distinct: bool = False) -> Labelled:
    return Labelled(axes, low, high, np.int32, distinct=distinct)


@dataclasses.dataclass(frozen=True)
class Example:
    function: Callable[..., object]
    arguments: Mapping[str, object]
    """A `Labelled` is traced, and any other value is an option."""
    results: str
    """The axes of each result, with spaces between."""
    divides: str = "BTH"
    """Along which of sequences, queries and heads the call runs on its shards."""
    derivative: Literal["formula", "reverse"] | None = "formula"
    """`"reverse"` is a hand-written rule."""
    name: str | None = None
    """The function's, unless this is a further form of it."""


PAGES, TABLE, LENGTHS = Labelled("LPGpD"), ints("BN", -1, 17, distinct=True), ints("B", 5, 17)
PAGED = dict(page_table=TABLE, lengths=LENGTHS, layer=ints("", 0, 2))
QUERIES, SLOTS = Labelled("BTHD", unit=0.25), ints("BTK", -1, 16)
SCALE, HEAD_SCALES = Labelled("", 1, 3, unit=0.125), Labelled("G", 1, 3)
ATTENTION = dict(q=QUERIES, k=Labelled("BSGD"), sinks=Labelled("H"))
MASKS = dict(q_lengths=ints("B", 3, 5), k_lengths=ints("B", 5, 65))
