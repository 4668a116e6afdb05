"""A warp's view of memory. Every access is checked for bounds, alignment and races."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from tests.support.ptx.races import ANY_LANE, GlobalHistory, GlobalObserver, cells_of

SHARED_BASE, SHARED_BYTES, BUFFER_SHIFT = 1024, 227 << 10, 40
WINDOW = 256 << 10
"""From one block's shared memory to the next's in a cluster. A wgmma's descriptor has only the bits below."""


def swizzle(addresses, span):
    """Where bytes lie in shared memory that is swizzled by `span` bytes."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


@functools.cache
def shared_noise(blocks):
    """What shared memory holds when a cluster of so many blocks starts."""
    return np.random.default_rng(0).integers(
        0, 256, (blocks - 1) * WINDOW + SHARED_BASE + SHARED_BYTES, np.uint8
    )


class Buffer(NamedTuple):
    data: np.ndarray
    history: GlobalHistory | None
    """None for an input, which a kernel may only read."""

    @classmethod
    def of(cls, array, is_result):
        return cls(array.reshape(-1).view(np.uint8), GlobalHistory(array.nbytes) if is_result else None)


def in_block(addresses, rank):
    """The same place in the shared memory of another block of the cluster."""
    return addresses % WINDOW + rank * WINDOW


def is_shared(addresses):
    return not int(addresses[0]) >> BUFFER_SHIFT


class Memory:
    """Shared memory, and the buffers, each at an address of its own. `lanes` are those of the addresses."""

    def __init__(self, block, observer):
        self.spaces, self.observer = [Buffer(block.shared, None), *block.buffers], observer
        self.warp = GlobalObserver(block, observer)

    def locate(self, addresses, size, alignment=None):
        space = int(addresses[0]) >> BUFFER_SHIFT
        buffer, offsets = self.spaces[space], addresses - (space << BUFFER_SHIFT)
        assert offsets.min() >= (0 if space else SHARED_BASE) and offsets.max() + size <= len(buffer.data), (
            "out of bounds"
        )
        assert not (offsets % (alignment or size)).any(), "misaligned"
        return buffer, offsets[:, None] + np.arange(size)

    def peek(self, addresses, size, alignment=None):
        """Reads for an asynchronous instruction, which tells the observer itself."""
        buffer, where = self.locate(addresses, size, alignment)
        return buffer.data[where]

    def poke(self, addresses, values):
        buffer, where = self.locate(addresses, values.shape[1])
        buffer.data[where] = values

    def read(self, addresses, size, lanes=ANY_LANE):
        buffer, where = self.locate(addresses, size)
        if is_shared(addresses):
            self.observer.load(cells_of(addresses, size), lanes)
        elif buffer.history:
            buffer.history.load(where, self.warp)
        return buffer.data[where]

    def write(self, addresses, values, lanes=ANY_LANE):
        buffer, where = self.locate(addresses, values.shape[1])
        changes = buffer.data[where] != values
        if is_shared(addresses):
            self.observer.store(cells_of(addresses, values.shape[1]), lanes, changes.any())
        else:
            self._history_of(buffer).store(where, self.warp, changes)
        buffer.data[where] = values

    def add(self, addresses, values, alignment):
        buffer, where = self.locate(addresses, values[0].nbytes, alignment)
        if is_shared(addresses):
            self.observer.atomic(cells_of(addresses, values[0].nbytes))
        else:
            self._history_of(buffer).atomic(where)
        np.add.at(buffer.data.view(values.dtype), where[:, :: values.itemsize] // values.itemsize, values)

    def count(self, address, amount):
        """One lane's atomic addition to a counter in global memory. Returns what was there."""
        buffer, where = self.locate(address, amount.nbytes)
        before = buffer.data[where].view(amount.dtype)
        self.add(address, amount, amount.nbytes)
        buffer.history.pass_through(where[0, 0], self.warp)
        return before

    def check_is_constant(self, addresses, size):
        buffer, where = self.locate(addresses, size)
        is_written = buffer.history and buffer.history.writer[where].any()
        assert not is_written, "a load through the read-only cache of what the kernel writes"

    @staticmethod
    def _history_of(buffer):
        assert buffer.history, "a write to an input"
        return buffer.history


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Sizes and strides count elements, outermost axis first."""

    buffer: int
    sizes: tuple
    strides: tuple
    box: tuple
    element_bytes: int
    swizzle: int

    def pair(self, corner, shared):
        """The global and shared addresses of each 16 bytes of the box at `corner`."""
        assert shared % 128 == 0, "misaligned"
        assert all(0 <= at <= n - size for at, n, size in zip(corner, self.sizes, self.box, strict=True)), (
            "out of bounds"
        )
        steps = [1] * (len(self.box) - 1) + [16 // self.element_bytes]
        axes = zip(corner, self.box, steps, self.strides, strict=True)
        offsets = sum(
            np.ix_(*(np.arange(at, at + size, step) * stride for at, size, step, stride in axes))
        ).ravel()
        in_shared = swizzle(shared + 16 * np.arange(len(offsets)), self.swizzle)
        return ((self.buffer + 1) << BUFFER_SHIFT) + offsets * self.element_bytes, in_shared
