"""How kernels are launched, and all that depends on jax's version or the TPU's generation."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jaxops._core.pool import TPU_LANES, PageLayout, copy_drawback
from jaxops._core.target import Target
from jaxops.pallas_kernels.common import types

Ref = types.Ref
HBM = pl.BlockSpec(memory_space=pl.ANY)

# Every TPU from v5e on has at least 64 MiB of vector memory; the compiler's default limit is lower.
_VMEM_LIMIT = 48 << 20
_BESIDE_RESIDENT = 24 << 20
_TYPES = (
    "float32",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int32",
    "int16",
    "int8",
    "uint32",
    "uint16",
    "uint8",
)


def refusal(target: Target, *dtypes: DTypeLike) -> str | None:
    """Returns why no kernel can handle values of these types on this TPU, or None if one can."""
    if not target.interpret and re.search(r"v[234]", target.kind):
        return f"the kernels are built for TPU v5e and later, not for {target.kind}"
    for dtype in dtypes:
        if jnp.dtype(dtype).name not in _TYPES:
            return f"a TPU kernel cannot load {jnp.dtype(dtype)} values"
    return None


def pages_drawback(layout: PageLayout) -> str | None:
    """Returns why a kernel that moves these pages runs only when it is named, if it does."""
    if layout.dtype == jnp.int8:
        return "for int8 pages the kernel has not been through the TPU compiler; name it to run it"
    return copy_drawback(layout, layout.tiled_for_tpu())


def resident_room(target: Target) -> int:
    """Returns the bytes of vector memory that a kernel may keep for its whole run, beside its tiles."""
    capacity = 128 << 20 if re.search(r"v5 lite|v5e|v6", target.kind) else 64 << 20
    return capacity - _BESIDE_RESIDENT - (8 << 20)


def launch(
    body: Callable[..., None],
    *,
    name: str,
    target: Target,
    out_shape: Any,
    parallel_axes: int = 0,
    aliases: dict[int, int] | None = None,
    own_copies: bool = True,
    resident_bytes: int = 0,
    **grid_spec: Any,
) -> Callable[..., Any]:
    """Returns a kernel with prefetched scalars. All but the first `parallel_axes` of its grid run in order.

    A kernel without `own_copies` has no races, so the interpreter does not look for them, which is slow.
    """
    semantics: list[Any] = [
        "parallel" if a < parallel_axes else "arbitrary" for a in range(len(grid_spec["grid"]))
    ]
    limit = max(_VMEM_LIMIT, resident_bytes + _BESIDE_RESIDENT)
    # Bounds checks are off: the kernels check every page id themselves, and the interpreter checks that they
    # do. The interpreter has one core, and fails on the semantics of a grid that `vmap` has extended.
    params = pltpu.CompilerParams(
        None if target.interpret else semantics, vmem_limit_bytes=limit, disable_bounds_checks=True
    )
    return pl.pallas_call(
        body,
        out_shape,
        grid_spec=pltpu.PrefetchScalarGridSpec(**grid_spec),
        input_output_aliases=aliases or {},
        compiler_params=params,
        interpret=pltpu.InterpretParams(detect_races=own_copies) if target.interpret else False,
        name=name,
    )


def laid_out_as_whole(chunk: Array, target: Target) -> Array:
    """Puts a chunk of a `[B, T, H, D]` array in the layout that XLA gives such an array as an argument.

    Otherwise the kernel's layout spreads to the whole array, which is then copied before or after the loop.
    An empty kernel fixes the layout, since `with_layout_constraint` cannot be exported.
    """
    if target.interpret:
        return chunk
    heads_last = chunk.shape[3] % TPU_LANES and not chunk.shape[2] % TPU_LANES
    stored = chunk.swapaxes(2, 3) if heads_last else chunk
    shape = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
    options = {"in_specs": [HBM], "out_specs": HBM, "input_output_aliases": {0: 0}, "name": "layout"}
    stored = pl.pallas_call(lambda *_: None, shape, **options)(stored)  # type: ignore[arg-type]
    return stored.swapaxes(2, 3) if heads_last else stored


def words_outside(pool: Array, target: Target) -> Array:
    """Returns the pool as 32-bit words for the interpreter, which cannot `bitcast` a ref as kernels do."""
    if not target.interpret or pool.dtype.itemsize == 4:
        return pool
    rows = pool.reshape(*pool.shape[:2], -1, 4 // pool.dtype.itemsize, pool.shape[3])
    return lax.bitcast_convert_type(rows.swapaxes(3, 4), jnp.uint32)
