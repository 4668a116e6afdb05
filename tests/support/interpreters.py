"""Tightens Pallas's interpreters for the tests and speeds them up, through jax's private modules."""

import contextlib
import operator
from unittest import mock

import jax
import numpy as np
from jax._src import callback, dispatch
from jax._src.pallas.mosaic.interpret.race_detection_state import _ranges_overlap
from jax._src.pallas.mosaic.interpret.vector_clock import NpVectorClock
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax.experimental.pallas import tpu as pltpu

_wgmma, _to_int = gpu_callbacks.wgmma, shared_memory._to_int


@gpu_callbacks.fail_on_exception
def _wgmma_with_race_check(**args):
    """The interpreter lets wgmma read operands that were never waited for or committed. This does not."""
    memory, thread = gpu_callbacks._get_shared_memory(), args["thread"]
    clocks, races = memory.incr_clock(thread), gpu_callbacks.get_races()
    for operand in "b" if args["a_is_value"] else "ab":
        key = gpu_callbacks.HostAllocationKey.from_array(args[f"{operand}_allocation_key_as_array"])
        access = memory.access(key, jax.tree.map(int, args[f"{operand}_transforms"]))
        for _, written, where, frame in list(races.writes[key]):
            if (written.clock > clocks.async_smem_clock.clock).any() and _ranges_overlap(access.range, where):
                raise RuntimeError(
                    f"wgmma reads what {frame} wrote, with no barrier_wait or commit_smem between"
                )
        races.check_read(thread, clocks.generic_clock, key, access, source_info=args["source_info"])
    memory.commit_smem(thread)  # wgmma reads in the async proxy, so a later TMA needs no fence after it.
    return _wgmma(**args)


def _callback_on_numpy_arrays(*args, callback, **_):
    """Every access of an interpreted kernel is a callback. jax's own first puts each argument on a device."""
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))


def _to_int_from_numpy_too(x):
    return x.item() if isinstance(x, np.ndarray) else _to_int(x)


def _ordered_as_lists(clock, other):
    """Each access is compared with all earlier ones, and on arrays this short NumPy's calls are the cost."""
    a, b = clock.clock.tolist(), other.clock.tolist()
    return a != b and (all(map(operator.le, a, b)) or all(map(operator.le, b, a)))


@contextlib.contextmanager
def checked():
    try:
        with (
            mock.patch.object(gpu_callbacks, "wgmma", _wgmma_with_race_check),
            mock.patch.object(callback, "io_callback_impl", _callback_on_numpy_arrays),
            mock.patch.object(NpVectorClock, "ordered", _ordered_as_lists),
            mock.patch.object(shared_memory, "_to_int", _to_int_from_numpy_too),
        ):
            yield
    finally:  # A failed kernel leaves state behind that would fail the tests after it.
        gpu_callbacks.reset_gpu_interpret_mode_state()
        pltpu.reset_tpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()
