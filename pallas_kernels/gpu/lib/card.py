"""What a GPU offers a kernel: its instructions, its shared memory and its number of multiprocessors."""

import dataclasses
import re

from jaxops._core.config import config_for, setting
from jaxops._core.sizes import round_up
from jaxops._core.target import Target

# A device that is present tells all this. One that a mesh only describes, to compile ahead of time, has just
# a name. The first match counts.
_CAPABILITIES = {
    r"\b(G?B100|G?B200|G?B300)\b": (10, 0),
    r"\bRTX 50[5-9]0|\bRTX PRO .*Blackwell|\bGB10\b": (12, 0),
    r"\b(G?H100|G?H200|H800|H20)\b": (9, 0),
    r"\b(L4|L20|L40S?)\b|\bRTX 40[5-9]0|\bAda\b": (8, 9),
    r"\b(A2|A10G?|A16|A40)\b|\bRTX (30[5-9]0|A\d+)": (8, 6),
    r"\b(A100|A800|A30)\b": (8, 0),
}
_SHARED_KIB = {(8, 0): 163, (9, 0): 227, (10, 0): 227}  # The others have 99.

BUFFER_GRAIN = 1 << 10
"""Mosaic rounds each buffer in shared memory up to this many bytes, however small it is."""
_STATIC_BYTES = 16  # Mosaic declares one byte statically, and the buffers start at the next multiple of 16.
_RESERVED_BYTES = 1 << 10  # The driver keeps this for itself in each block.
_BLOCK_GRAIN = 128  # And gives a block a multiple of this.
_BARRIER_BYTES = _BLOCK_GRAIN - _STATIC_BYTES  # What that leaves beside whole buffers: room for 14 barriers.


@dataclasses.dataclass(frozen=True)
class Card:
    """The defaults are an H100's, and stand for what a device does not tell, as in the interpreter."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    """The most shared memory that one block may have."""
    portable: bool = setting(False, (0, 1))
    """Whether kernels keep to Ampere's `mma` and `cp.async`, in place of Hopper's wgmma and TMA."""

    def __post_init__(self) -> None:
        # wgmma exists on Hopper alone, so later cards take the portable kernels too.
        object.__setattr__(self, "portable", bool(self.portable) or self.capability != (9, 0))

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def smem_bytes(self) -> int:
        """The shared memory that a block's buffers may fill. The rest is for barriers and small buffers."""
        return self.shared_bytes - (3 << 10)

    def blocks_that_fit(self, block_bytes: int) -> int:
        """Returns how many blocks of this size an SM's shared memory holds, as the driver counts it."""
        taken = round_up(block_bytes + _STATIC_BYTES, _BLOCK_GRAIN) + _RESERVED_BYTES
        return (self.shared_bytes + _RESERVED_BYTES) // taken

    def resident_blocks(self, buffer_bytes: int) -> int:
        """Returns whether an SM holds one single warpgroup or two, which is what its registers allow.

        `buffer_bytes` counts each of the block's buffers in whole `BUFFER_GRAIN`s.
        """
        return 2 if self.blocks_that_fit(buffer_bytes + _BARRIER_BYTES) >= 2 else 1

    def no_room(self, what: str) -> str:
        """Words a refusal."""
        return f"{what} do not fit in this GPU's {self.shared_bytes >> 10} KiB of shared memory"


def _capability(target: Target) -> tuple[int, int] | None:
    if target.interpret:  # Then the `Card` config says which GPU to stand in for.
        return config_for(Card, target).capability
    by_name = (capability for names, capability in _CAPABILITIES.items() if re.search(names, target.kind))
    return target.capability or next(by_name, None)


def card_refusal(target: Target) -> str | None:
    """Says why no kernel runs on this GPU, if none does."""
    capability = _capability(target)
    if capability is None or capability < (8, 0):
        return f"the kernels need an NVIDIA GPU of compute capability 8.0 or later, and this is {target.kind}"
    return None


def card_for(target: Target) -> Card:
    """Describes a GPU that has no `card_refusal`."""
    card = config_for(Card, target)
    capability = _capability(target)
    if target.interpret or capability is None:
        return card
    return dataclasses.replace(
        card,
        capability=capability,
        multiprocessors=target.cores or card.multiprocessors,
        shared_bytes=target.shared_bytes or _SHARED_KIB.get(capability, 99) << 10,
    )
