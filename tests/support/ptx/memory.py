"""A block's view of memory. Every access is checked for bounds and alignment."""

import dataclasses

import numpy as np

SHARED_BASE, SHARED_BYTES, BUFFER_SHIFT = 1024, 227 << 10, 40


def swizzle(addresses, span):
    """Where bytes lie in shared memory that is swizzled by `span` bytes."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


class Memory:
    """Shared memory, which starts as noise, and the buffers, each at an address of its own."""

    def __init__(self, buffers):
        shared = np.random.default_rng(0).integers(0, 256, SHARED_BASE + SHARED_BYTES, np.uint8)
        self.spaces = [shared, *(x.reshape(-1).view(np.uint8) for x in buffers)]

    def locate(self, addresses, size, alignment=None):
        space, offsets = int(addresses[0]) >> BUFFER_SHIFT, addresses.astype(np.int64)
        data, offsets = self.spaces[space], offsets - (space << BUFFER_SHIFT)
        assert offsets.min() >= (0 if space else SHARED_BASE) and offsets.max() + size <= len(data), (
            "out of bounds"
        )
        assert not (offsets % (alignment or size)).any(), "misaligned"
        return data, offsets[:, None] + np.arange(size)

    def read(self, addresses, size, alignment=None):
        data, where = self.locate(addresses, size, alignment)
        return data[where]

    def write(self, addresses, values):
        data, where = self.locate(addresses, values.shape[1])
        data[where] = values

    def add(self, addresses, values, alignment):
        data, where = self.locate(addresses, values[0].nbytes, alignment)
        np.add.at(data.view(values.dtype), where[:, :: values.itemsize] // values.itemsize, values)


@dataclasses.dataclass
class Barrier:
    """An mbarrier. The copies that count on it land only when a thread waits for them."""

    arrivals: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    copies: list = dataclasses.field(default_factory=list)

    def arrive(self, count, awaited_bytes=0):
        self.arrived, self.awaited_bytes = self.arrived + count, self.awaited_bytes + awaited_bytes
        assert self.arrived <= self.arrivals, "too many arrivals in one phase"
        if self.arrived == self.arrivals and not self.awaited_bytes:
            self.arrived, self.phase = 0, self.phase + 1

    def has_passed(self, parity):
        while self.phase % 2 == parity and self.copies:
            self.arrive(0, -self.copies.pop(0)())
        return self.phase % 2 != parity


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
