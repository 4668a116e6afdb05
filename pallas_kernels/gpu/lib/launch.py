"""How kernels are launched, and all that depends on jax's version, its internals or the interpreter."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.sizes import round_up
from jaxops._core.target import Target, default_device
from jaxops.pallas_kernels.common.types import Ref
from jaxops.pallas_kernels.gpu.lib.card import BUFFER_GRAIN, Card, card_for
from jaxops.pallas_kernels.gpu.lib.pointers import kept_apart, with_aligned_pointers

# From jax 0.12 on, inline code that is given a kernel's input must promise not to write to it.
READ_ONLY = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()
# jax 0.11.0 takes a few more registers for the same loop.
SHORT_OF_REGISTERS = jax.__version_info__ < (0, 11, 1)
# Buffers that share their memory. jax 0.12.2 moved it.
RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion
_MBARRIER_BYTES = 8
CLUSTER_AXIS = "member"
RegisterLayout = Any
"""Says which thread holds which element of an array. `plgpu.Layout`'s kinds have no public base class."""

# Mosaic GPU has no public way to do what these private parameters do. Without one no GPU kernel loads, and
# the automatic choice is xla.
for _class, _parameters in (
    (mgpu.TiledLayout, {"_check_canonical"}),
    (mgpu.FragmentedArray, {"_registers", "_layout", "_is_signed"}),
):
    if _missing := _parameters - set(inspect.signature(_class).parameters):
        raise ImportError(f"Mosaic GPU's {_class.__name__} has no parameter {min(_missing)}")


def threads_for(target: Target) -> ModuleType:
    """Returns the module `threads`, or `threads_interpreter_stub` if the kernel is interpreted."""
    # Imported here, since `threads` imports this module.
    from jaxops.pallas_kernels.gpu.lib import threads, threads_interpreter_stub

    return threads_interpreter_stub if target.interpret else threads


def warps_for(target: Target) -> ModuleType:
    """Likewise for the module `warps`."""
    from jaxops.pallas_kernels.gpu.lib import warps, warps_interpreter_stub

    return warps_interpreter_stub if target.interpret else warps


def cluster_for(target: Target, blocks: int) -> int:
    """Returns the size of a cluster that shares its copies. The interpreter cannot, so there it is 1."""
    return 1 if target.interpret else blocks


def launch(
    body: Callable[..., None],
    *,
    name: str,
    target: Target,
    blocks: int,
    scratch_types: Sequence[object] = (),
    pools: Sequence[Ref] = (),
    resident_blocks: int | None = None,
    approx_math: bool = False,
    auto_barriers: bool = True,
    reduction_bytes: int = 0,
    cluster: int = 1,
    **options: Any,
) -> Callable[..., Any]:
    """Returns a kernel whose grid has the one axis `"block"`, since CUDA limits the other two to 65,535.

    `pools` are the operands that must not be copied: see `pointers`. `resident_blocks` is how many blocks on
    one SM the kernel's plan counts on, if it counts them. With a `cluster` of several blocks, `"block"`
    counts the clusters, and `CLUSTER_AXIS` the blocks in one.
    """
    card = card_for(target)
    check_room(
        name, card, block_bytes(scratch_types) + round_up(reduction_bytes, BUFFER_GRAIN), resident_blocks
    )
    # Lane semantics takes layouts as they are written. Inferring them can take minutes.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=approx_math,
        reduction_scratch_bytes=reduction_bytes,  # Shared memory, for reductions across warps.
        unsafe_no_auto_barriers=not auto_barriers,
    )

    if cluster > 1:
        options |= {"cluster": (cluster,), "cluster_names": (CLUSTER_AXIS,)}

    def kernel_of(body: Callable[..., None]) -> Callable[..., Any]:
        kernel = plgpu.kernel(
            body,
            grid=(blocks // cluster,),
            grid_names=("block",),
            kernel_name=name,
            scratch_types=scratch_types,
            compiler_params=params,
            interpret=plgpu.InterpretGPUParams(detect_races=True) if target.interpret else None,
            **options,
        )
        # jax 0.11.0 wraps it in a rule for `vmap`, which takes no refs. Operators have a rule of their own.
        kernel = getattr(kernel, "fun", kernel) if jax.__version_info__ < (0, 11, 1) else kernel
        return lowered_for(target, kernel)

    return with_aligned_pointers(kernel_of, body, pools, threads_for(target))


def launch_in_place(
    body: Callable[..., None], *, out_type: Sequence[object] = (), **options: Any
) -> Callable[..., tuple[Any, list[Any]]]:
    """Like `launch`, for a kernel that updates its last operand. It returns that, then its other results."""
    kernel = launch(body, out_type=list(out_type), **options)

    def run(*operands: object) -> tuple[Any, list[Any]]:
        def update(refs: tuple[Any, list[Any]]) -> None:
            # Only refs leave `run_state`. These are assigned whole, so they alias nothing.
            results = kernel(*operands[:-1], refs[0])
            for ref, result in zip(jax.tree.leaves(refs[1]), jax.tree.leaves(results), strict=True):
                ref[...] = result

        empty = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), list(out_type))
        updated, results = pl.run_state(update)((kept_apart(operands[-1]), empty))
        return kept_apart(updated), results

    return run


def block_bytes(scratch_types: object) -> int:
    """Returns the shared memory that Mosaic asks the driver for, to hold these buffers and barriers."""
    total = 0
    for x in jax.tree.leaves(scratch_types):
        if isinstance(x, plgpu.Barrier | plgpu.ClusterBarrier):
            total += _MBARRIER_BYTES * int(np.prod(x.num_barriers))
        elif isinstance(x, RefUnion):
            total += max(map(block_bytes, x.refs))
        else:
            total += round_up(math.prod(x.shape) * np.dtype(x.dtype).itemsize, BUFFER_GRAIN)
    return total


def check_room(name: str, card: Card, shared_bytes: int, resident_blocks: int | None) -> None:
    """Holds a plan, which adds up sizes to choose its tiles, to the buffers that the kernel then asks for."""
    fitting = card.blocks_that_fit(shared_bytes)
    assert fitting >= (resident_blocks or 1), f"an SM holds only {fitting} of {name}'s {shared_bytes} bytes"


@dataclasses.dataclass(frozen=True)
class _DescribedGpu(jax.sharding.AbstractDevice):
    compute_capability: str = ""


def lowered_for(target: Target, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Tells Mosaic the architecture of a GPU that is not the default device, which it would take for Hopper.

    Mosaic asks the device of the mesh under which the kernel was traced. LLVM aborts on a wrong guess. The
    mesh has no axes, since any other would have to be the operands' own.
    """
    if target.interpret or target.kind == default_device().device_kind:
        return kernel
    capability = ".".join(map(str, card_for(target).capability))
    described = _DescribedGpu(target.kind, target.cores, target.platform, capability)

    def run(*operands: object) -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=described)):
            return kernel(*operands)

    return run


def row_major_layout(rows: int, columns: int, vector: int) -> RegisterLayout:
    """Distributes a tile over a warpgroup so that neighbouring lanes hold neighbouring vectors of a row.

    All three sizes are powers of two. Threads that a small tile leaves over repeat the others' work.
    """
    lane_columns = min(columns // vector, 32)
    warp_columns = min(columns // vector // lane_columns, 4)
    lane_rows = min(32 // lane_columns, rows)
    warp_rows = min(4 // warp_columns, rows // lane_rows)
    warp_tile = (lane_rows, lane_columns * vector)
    tiling = plgpu.Tiling(((warp_rows * warp_tile[0], warp_columns * warp_tile[1]), warp_tile, (1, vector)))
    layout = mgpu.TiledLayout(
        tiling,
        warp_dims=(*_repeats(4 // (warp_rows * warp_columns)), -6, -5),
        lane_dims=(*_repeats(32 // (lane_rows * lane_columns)), -4, -3),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _repeats(times: int) -> tuple[plgpu.Replicated, ...]:
    # Mosaic's reductions take two warp axes for 2 x 2, so with `Replicated(1)` they would add half the warps.
    return (plgpu.Replicated(times),) if times > 1 else ()


def _addressable(ref: Ref) -> Ref:
    """jax 0.11.0 cannot load or store a tile of one row that is part of a longer row, but for this detour."""
    if jax.__version_info__ < (0, 11, 1) and len(ref.shape) == 2 and ref.shape[0] == 1:
        return ref.at[0].reshape(ref.shape)
    return ref


def load(ref: Ref, layout: RegisterLayout) -> Array:
    """Loads without asking for a proof that the access is free of bank conflicts."""
    return plgpu.load(_addressable(ref), layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """Stores without asking for that proof."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:  # Before jax 0.12, a plain store to global or untiled memory asks for none.
        _addressable(ref)[...] = value
