"""Keeps a long run of tests under Linux's limit on the memory mappings of a process.

Each kernel that XLA compiles for the CPU takes mappings for as long as jax caches it. At the limit, 65,530 by
default, the next compilation ends the process with a segmentation fault. A worker gets there in about 1,300
operator tests.
"""

import gc
from pathlib import Path

import jax

MAPS = Path("/proc/self/maps")


def count():
    return MAPS.read_bytes().count(b"\n") if MAPS.exists() else 0


def release_above(most):
    """Drops the compiled programs if the process has more than `most` mappings."""
    if count() > most:
        jax.clear_caches()
        gc.collect()
