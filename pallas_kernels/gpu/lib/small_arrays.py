"""Hands a kernel its lengths, scales and other small inputs as one array.

XLA launches a kernel for each operand that it must clamp or fill in, and a launch takes a tenth of a short
decode step. It makes their concatenation in one. The layer's number is left out where the layers of an
unrolled model can then share that launch.
"""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SmallArrays:
    """int32 and float32 arrays, each of which counts as flat. Made outside a kernel, and read inside."""

    words: Ref
    places: tuple[tuple[str, int, Any], ...] = dataclasses.field(metadata={"static": True})
    """Each array's name, first word and type."""

    @classmethod
    def of(cls, **arrays: Array) -> "SmallArrays":
        places, first = [], 0
        for name, x in arrays.items():
            places.append((name, first, x.dtype))
            first += x.size
        words = [lax.bitcast_convert_type(x, jnp.int32).ravel() for x in arrays.values()]
        words.append(jnp.zeros(-first % 4, jnp.int32))  # LLVM widens neighbouring loads to 16 bytes.
        return cls(jnp.concatenate(words), tuple(places))

    def read(self, name: str, index: Index = 0) -> Array:
        first, dtype = self._find(name)
        return lax.bitcast_convert_type(self.words[first + index], dtype)

    def place_of(self, name: str, index: Index) -> Index:
        """Returns where an element is among the words."""
        return self._find(name)[0] + index

    def gather(self, name: str, index: Array, layout: RegisterLayout, threads: ModuleType) -> Array:
        first, dtype = self._find(name)
        return lax.bitcast_convert_type(threads.gather(self.words, first + index, layout), dtype)

    def _find(self, wanted: str) -> tuple[int, Any]:
        return next((first, dtype) for name, first, dtype in self.places if name == wanted)
