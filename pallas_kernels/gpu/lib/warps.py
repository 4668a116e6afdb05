"""Inline PTX for work that is shared out, and whose results are then brought together.

As for `threads`, the interpreter has a stand-in with the same functions, and `launch.warps_for` picks one.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu import LaunchContext
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.pallas_kernels.gpu.lib import ptx
from jaxops.pallas_kernels.gpu.lib.ptx import Fragment, Value
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref

_SCALAR = plgpu.Layout.WG_SPLAT(())


def arrives_last(counters: Ref, index: Index, expected: Array) -> Array:
    """Counts this warpgroup in at `counters[index]`, in global memory, which starts at 0.

    It waits for the warpgroup, and returns whether that was the last of `expected`. The last may then load
    what all the others stored before they came here.
    """

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), _SCALAR, _SCALAR),
        return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR),
    )
    def emit(_: LaunchContext, counters: Value, index: Fragment, expected: Fragment) -> Fragment:
        # One thread acts for all. Its first fence releases their stores, and its second acquires the others'.
        warp, lane = ptx.warp_and_lane()
        acts = (warp == 0) & (lane == 0)
        ptx.barrier()
        ptx.asm("@$0 fence.acq_rel.gpu;", acts)
        add = "mov.b32 $0, -1; @$2 atom.relaxed.gpu.global.add.u32 $0, [$1], 1;"
        earlier = ptx.integer(ptx.asm(add, ptx.address(counters, index), acts, result_bits=32))
        ptx.asm("@$0 fence.acq_rel.gpu;", acts)
        return ptx.count_in_warpgroup(earlier == expected - 1)

    return emit(counters, jnp.asarray(index, jnp.int32), expected) > 0
