"""Reads what a compiled program sends between devices."""

import math
import re
from typing import NamedTuple

from jax.stages import Compiled

# An asynchronous collective counts where it is done, since the type of its start has its operand too.
_INSTRUCTION = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-done)?\("
_ARRAY = r"(?:pred|[a-z]+(\d+)\w*)\[(.*?)\]"


class Collective(NamedTuple):
    kind: str
    largest: int
    """The elements of its largest result."""
    bytes: int
    """Those of all its results, on one device."""


def collectives_of(compiled: Compiled) -> list[Collective]:
    """One in a loop is listed once."""

    def read(types: str, kind: str) -> Collective:
        arrays = [
            (math.prod(map(int, re.findall(r"\d+", shape))), int(bits or 8))
            for bits, shape in re.findall(_ARRAY, types)
        ]
        return Collective(
            kind, max(size for size, _ in arrays), sum(size * bits // 8 for size, bits in arrays)
        )

    return [read(*found) for found in re.findall(_INSTRUCTION, compiled.as_text() or "")]
