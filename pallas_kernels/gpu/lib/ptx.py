"""Emits PTX for one thread, inside `plgpu.inline_mgpu`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, gpu, llvm

Value = ir.Value[Any]
"""One of MLIR's: a register, or the memref that a `Ref` has become."""
Fragment = mgpu.FragmentedArray
"""This thread's registers of an array, with Python's operators. It may be a scalar."""
Scalar = Value | Fragment | int

_CONSTRAINTS = {1: "b", 16: "h", 32: "r", 64: "l"}


def int_type(bits: int) -> ir.IntegerType:
    return ir.IntegerType.get_signless(bits)


def _value(x: Scalar) -> Value:
    if isinstance(x, mgpu.FragmentedArray):
        return x.registers.item()
    return mgpu.c(x, int_type(32)) if isinstance(x, int) else x


def integer(x: Scalar) -> Fragment:
    """Wraps `x` as an int32 that has Python's operators."""
    return mgpu.FragmentedArray.splat(_value(x), (), is_signed=True)


def warp_and_lane(warpgroups: int = 1) -> tuple[Fragment, Fragment]:
    """Returns this thread's warp within that many warpgroups, a power of two, and its lane."""
    thread = integer(mgpu.thread_idx()) & (128 * warpgroups - 1)
    return thread >> 5, thread & 31


def barrier(warpgroups: int = 1) -> None:
    """Waits for this warpgroup, or else for the whole block, which has `warpgroups`."""
    if warpgroups == 1:
        mgpu.warpgroup_barrier()
    else:
        gpu.barrier()


def count_in_warpgroup(holds: Fragment) -> Fragment:
    """Waits for this warpgroup, as `barrier` does, and returns in how many threads `holds` is True."""
    number = (integer(mgpu.thread_idx()) >> 7) + 1  # Mosaic's own for it. Barrier 0 is the whole block's.
    return integer(asm("bar.red.popc.u32 $0, $1, 128, $2;", number, holds, result_bits=32))


def _emit(result: ir.Type, values: list[Value], text: str, constraints: list[str]) -> Any:
    emitted = llvm.InlineAsmOp(
        result, values, text, ",".join([*constraints, "~{memory}"]), has_side_effects=True
    )
    # The whole warp must run these together, so LLVM may not copy them into branches.
    if ".sync." in text or text.startswith("bar."):
        emitted.attributes["convergent"] = ir.UnitAttr.get()
    return emitted.res


def asm(text: str, *operands: Scalar, result_bits: int = 0) -> Any:
    """Emits `text`, in order with memory accesses. `$0` is the result, if any, and the operands follow."""
    values = [_value(x) for x in operands]
    constraints = [f"=&{_CONSTRAINTS[result_bits]}"] if result_bits else []
    constraints += [_CONSTRAINTS[x.type.width] for x in values]
    result = int_type(result_bits) if result_bits else ir.Type.parse("!llvm.void")
    emitted = _emit(result, values, text, constraints)
    return emitted if result_bits else None


def asm_with_results(text: str, count: int, *operands: Scalar, floats: bool = False) -> list[Value]:
    """Like `asm`, for one instruction with several 32-bit results. They may take its operands' registers."""
    values = [_value(x) for x in operands]
    kind = ir.F32Type.get() if floats else int_type(32)
    constraints = ["=f" if floats else "=r"] * count
    constraints += ["f" if isinstance(x.type, ir.F32Type) else "r" for x in values]
    results = llvm.StructType.get_literal([kind] * count)
    emitted = _emit(results, values, text, constraints)
    return [llvm.extractvalue(kind, emitted, [i]) for i in range(count)]


def shuffle_up(x: Fragment, distance: int) -> Fragment:
    return integer(asm(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", x, result_bits=32))


def swap_with_neighbour(first: Fragment, second: Fragment, distance: int) -> tuple[Fragment, Fragment]:
    """Of two lanes `distance` apart, gives the lower both `first`s and the upper both `second`s."""
    is_upper = (warp_and_lane()[1] & distance) != 0
    sent = is_upper.select(first, second)
    got = integer(asm(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", sent, result_bits=32))
    return is_upper.select(got, first), is_upper.select(second, got)


def transpose_in_quad(values: Sequence[Fragment]) -> list[Fragment]:
    """Among four neighbouring lanes, gives lane `i` each lane's `values[i]`. They are `integer`s."""
    values = list(values)
    for low, high in ((0, 1), (2, 3), (0, 2), (1, 3)):
        values[low], values[high] = swap_with_neighbour(values[low], values[high], high - low)
    return values


def space(ref: Value) -> str:
    return "shared" if mgpu.utils.is_smem_ref(ref) else "global"


def element_bytes(ref: Value) -> int:
    return mgpu.bytewidth(ref.type.element_type)


def row_stride(ref: Value) -> int:
    return ref.type.get_strides_and_offset()[0][0]


def address(ref: Value, index: Scalar, row: Scalar = 0, stride: int = 0) -> Value:
    """Returns the address of element `row * stride + index`: 32 bits in shared memory, 64 in global."""
    kind = int_type(32 if space(ref) == "shared" else 64)
    size = element_bytes(ref)
    found = llvm.ptrtoint(kind, mgpu.utils.memref_ptr(ref))
    for count, factor in ((row, stride * size), (index, size)):
        count = _value(count) if kind.width == 32 else arith.extsi(kind, _value(count))
        found = arith.addi(found, arith.muli(count, mgpu.c(factor, kind)))
    return found


def as_bits(x: Value) -> Value:
    return arith.bitcast(int_type(mgpu.bitwidth(x.type)), x)


def _vector_length(array: Fragment) -> int:
    assert isinstance(array.layout, mgpu.TiledLayout)
    return array.layout.vector_length


def elements(*arrays: Fragment) -> Iterator[tuple[Value, ...]]:
    """Yields this thread's elements of arrays that share a layout, side by side."""
    for registers in zip(*(x.registers.flat for x in arrays), strict=True):
        for i in range(_vector_length(arrays[0])):
            yield tuple(llvm.extractelement(register, mgpu.c(i, int_type(32))) for register in registers)


def words(array: Fragment) -> list[Fragment]:
    """Returns this thread's registers, each of 32 bits, as `integer`s."""
    return [integer(llvm.bitcast(int_type(32), register)) for register in array.registers.flat]


def assemble(bits: Sequence[Scalar], like: Fragment, dtype: DTypeLike) -> Fragment:
    """Undoes `elements`: builds an array of `dtype`, in the layout of `like`, from this thread's bits."""
    length = _vector_length(like)
    kind = mgpu.utils.dtype_to_ir_type(dtype)
    registers = np.empty(like.registers.size, object)
    for at in range(len(registers)):
        registers[at] = llvm.mlir_undef(ir.VectorType.get((length,), kind))
        for i in range(length):
            element = arith.bitcast(kind, _value(bits[at * length + i]))
            registers[at] = llvm.insertelement(registers[at], element, mgpu.c(i, int_type(32)))
    signed = None if jnp.issubdtype(dtype, jnp.floating) else True
    return mgpu.FragmentedArray(
        _registers=registers.reshape(like.registers.shape), _layout=like.layout, _is_signed=signed
    )
