"""Counts the global memory that a call's kernels touch, by executing their PTX."""

from unittest import mock

import jax
import numpy as np

import jaxops
from tests.support.ptx.launch import as_ptx
from tests.support.ptx.memory import BUFFER_SHIFT, Memory

SECTOR = 32  # The bytes that L2 moves at once.


def issued_bytes(fn, *args, multiprocessors=4):
    """Each instruction of a warp counts the sectors that it touches."""
    sectors, locate = [], Memory.locate

    def counting(memory, addresses, size, alignment=None):
        if int(addresses[0]) >> BUFFER_SHIFT:
            sectors.append(len(np.unique((addresses[:, None] + np.arange(size)) // SECTOR)))
        return locate(memory, addresses, size, alignment)

    machine = as_ptx(multiprocessors=multiprocessors)
    with machine, jaxops.use_implementation("gpu"), mock.patch.object(Memory, "locate", counting):
        jax.block_until_ready(fn(*args))
    return SECTOR * sum(sectors)
