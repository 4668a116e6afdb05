"""Inline PTX for work that warps or blocks share out, and whose results are then brought together.

As for `threads`, the interpreter has a stand-in with the same functions, and `launch.warps_for` picks one.
"""

import functools
import math
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu import LaunchContext
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from jaxops.pallas_kernels.gpu.lib import ptx
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout
from jaxops.pallas_kernels.gpu.lib.mma import Blocks, multiply
from jaxops.pallas_kernels.gpu.lib.operands import Tile
from jaxops.pallas_kernels.gpu.lib.ptx import Fragment, Value
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, WARPS, Index, Ref

_SCALAR = plgpu.Layout.WG_SPLAT(())
_SWIZZLED = plgpu.RefType((plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))


def mma_by_warp(total: Array, a: Tile | Array, b: Tile) -> Array:
    """Like `threads.mma` for one term, but each warp takes its own quarter of the rows stored in `b`."""
    own_rows = b.ref.shape[0] // WARPS

    @plgpu.inline_mgpu(
        arg_types=(MATRIX, _SWIZZLED if isinstance(a, Tile) else MATRIX, _SWIZZLED),
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=MATRIX),
    )
    def emit(_: LaunchContext, total: Fragment, left: Any, right: Value) -> Fragment:
        term = Blocks(left, is_left=True, transposed=False) if isinstance(a, Tile) else left
        blocks = Blocks(right, False, b.transposed, first_column=b.columns.start or 0, own_rows=own_rows)
        return multiply(total, [term], blocks, a.shape[1], b.ref.dtype)

    return emit(total, a.ref if isinstance(a, Tile) else plgpu.layout_cast(a, MATRIX), b.ref)


def over_warps(x: Array, layout: RegisterLayout, operation: Literal["max", "sum"], scratch: Ref) -> Array:
    """Combines the four warps' rows of `x`, in their order, and gives each warp the result.

    `x` is float32, in `MATRIX` or `PER_ROW`. It waits for the warpgroup, and then overwrites `scratch`, which
    is a `swizzled` tile of 64 rows.
    """
    vector = 4 if x.ndim == 2 else 2
    at_once = math.prod(scratch.shape) * scratch.dtype.itemsize // (128 * 4)  # The floats of each thread.
    registers = ", ".join(f"${i}" for i in range(vector))
    combine = arith.maximumf if operation == "max" else arith.addf

    @plgpu.inline_mgpu(
        arg_types=(layout, _SWIZZLED), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    )
    def emit(_: LaunchContext, x: Fragment, scratch: Value) -> Fragment:
        # The same lane of each warp holds the same elements, so the registers go as they are, side by side.
        warp, lane = ptx.warp_and_lane()
        first_warp = ptx.integer(ptx.address(scratch, 0)) + lane * (4 * vector)
        own = first_warp + warp * (32 * 4 * vector)
        values, results = [ptx.as_bits(value) for (value,) in ptx.elements(x)], []
        for first in range(0, len(values), at_once):
            part = values[first : first + at_once]
            ptx.barrier()
            for i in range(0, len(part), vector):
                store = f"st.shared.v{vector}.b32 [${vector}+{128 * 4 * i}], {{{registers}}};"
                ptx.asm(store, *part[i : i + vector], own)
            ptx.barrier()
            for i in range(0, len(part), vector):
                offsets = (4 * (128 * i + 32 * vector * other) for other in range(WARPS))
                loads = (f"ld.shared.v{vector}.f32 {{{registers}}}, [${vector}+{at}];" for at in offsets)
                by_warp = [ptx.asm_with_results(load, vector, first_warp, floats=True) for load in loads]
                results += [functools.reduce(combine, same) for same in zip(*by_warp, strict=True)]
        return ptx.assemble(results, like=x, dtype=jnp.float32)

    return emit(plgpu.layout_cast(x, layout), scratch)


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
