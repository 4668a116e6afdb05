"""Gathers, scatters and atomics, in which each thread has its own address, and products from registers.

Pallas cannot express these, so they are inline PTX. The interpreter cannot run PTX, so
`threads_interpreter_stub` has the same functions in plain Pallas, and `launch.threads_for` picks a module. An
indexed ref is contiguous and counts as flat. Nothing here waits for other threads unless it says so.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import LaunchContext
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.alignment import BUFFER_ALIGNMENT
from jaxops._core.scaled_rows import CodeLayout
from jaxops.pallas_kernels.gpu.lib import codes, ptx
from jaxops.pallas_kernels.gpu.lib.launch import READ_ONLY, RegisterLayout
from jaxops.pallas_kernels.gpu.lib.mma import Blocks, multiply
from jaxops.pallas_kernels.gpu.lib.operands import Tile
from jaxops.pallas_kernels.gpu.lib.ptx import Fragment, Value
from jaxops.pallas_kernels.gpu.lib.scaled_table import ScaledTable
from jaxops.pallas_kernels.gpu.lib.tiles import BLOCKED, MATRIX, PER_ROW, Index, Ref

_DEEPEST = 256  # A longer product is a loop, or ptxas loads so far ahead that it spills.
_WRITABLE = plgpu.RefType()
_SWIZZLED = plgpu.RefType((plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))


def _inline(
    arg_types: Sequence[object], like: Array | np.ndarray | None = None, layout: RegisterLayout = None
) -> Callable[..., Any]:
    result = None if like is None else plgpu.ShapeDtypeStruct(like.shape, like.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=arg_types, return_type=result)


def blocks_for(items: int) -> int:
    """Returns the grid size of a kernel whose items add to the same sums. Each item gets a block."""
    return items


def for_own_items(
    items: int, work: Callable[[Array], None], between: Callable[[], None] | None = None
) -> None:
    """Calls `work` on each item of this block in that grid. Several warpgroups must meet `between` two."""
    work(lax.axis_index("block"))


def programs_for(warpgroups: int) -> int:
    """Returns the `num_threads` of a kernel whose warpgroups count into the same bins."""
    return warpgroups


def sync(warpgroups: int = 1) -> None:
    """Waits for the warpgroup, or for all the block's `warpgroups`. Their writes are then visible to them."""
    _inline(())(lambda _: ptx.barrier(warpgroups))()


def stop_unless_aligned(ref: Ref) -> None:
    """Ends the launch with an error if an operand does not start where Mosaic assumes."""
    test = f"and.b64 low, $0, {BUFFER_ALIGNMENT - 1}; setp.ne.b64 odd, low, 0;"
    text = f"{{ .reg .b64 low; .reg .pred odd; {test} @odd trap; }}"
    _inline((READ_ONLY,))(lambda _, ref: ptx.asm(text, ptx.address(ref, 0)))(ref)


def gather(ref: Ref, index: Array, layout: RegisterLayout, mask: Array | None = None) -> Array:
    """Returns `ref[index]`, with 0 where `mask` is False."""
    bits = 8 * ref.dtype.itemsize

    def emit(_: LaunchContext, ref: Value, index: Fragment, mask: Fragment | None = None) -> Fragment:
        load = f"ld.{ptx.space(ref)}.b{bits} $0, [$1];"
        if mask is not None:
            load = f"mov.b{bits} $0, 0; @$2 {load}"
        loaded = [
            ptx.asm(load, ptx.address(ref, i), *on, result_bits=bits)
            for i, *on in ptx.elements(index, *([] if mask is None else [mask]))
        ]
        return ptx.assemble(loaded, like=index, dtype=dtype)

    dtype = ref.dtype
    arrays = [plgpu.layout_cast(x, layout) for x in (index, mask) if x is not None]
    like = np.empty(index.shape, dtype)
    return _inline((READ_ONLY, *[layout] * len(arrays)), like, layout)(emit)(ref, *arrays)


def scatter(ref: Ref, index: Array, values: Array, layout: RegisterLayout, mask: Array | None = None) -> None:
    """Sets `ref[index] = values` where `mask` is True."""
    bits = 8 * ref.dtype.itemsize

    def emit(_: LaunchContext, ref: Value, *arrays: Fragment) -> None:
        for i, value, *on in ptx.elements(*arrays):
            store = f"{'@$2 ' * len(on)}st.{ptx.space(ref)}.b{bits} [$0], $1;"
            ptx.asm(store, ptx.address(ref, i), ptx.as_bits(value), *on)

    arrays = [plgpu.layout_cast(x, layout) for x in (index, values, mask) if x is not None]
    _inline((_WRITABLE, *[layout] * len(arrays)))(emit)(ref, *arrays)


def count(ref: Ref, index: Array, layout: RegisterLayout, mask: Array) -> None:
    """Does `ref[index] += 1` atomically, where `mask` is True."""

    @_inline((_WRITABLE, layout, layout))
    def emit(_: LaunchContext, ref: Value, index: Fragment, mask: Fragment) -> None:
        for i, on in ptx.elements(index, mask):
            ptx.asm(f"@$1 red.{ptx.space(ref)}.add.u32 [$0], 1;", ptx.address(ref, i), on)

    emit(ref, index, mask)


def prefix_sum(x: Array, scratch: Ref) -> tuple[Array, Array]:
    """Returns the exclusive prefix sum of `x`, which is int32 `[128, n]` in `BLOCKED`, and the total.

    It waits for all threads. `scratch` is an int32 for each warp, in shared memory. With more than four, the
    sum runs on through all the block's warpgroups.
    """
    warps = scratch.shape[0]
    results = (
        plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=BLOCKED),
        plgpu.ShapeDtypeStruct((), x.dtype, layout=plgpu.Layout.WG_SPLAT(())),
    )

    @plgpu.inline_mgpu(arg_types=(BLOCKED, _WRITABLE), return_type=results)
    def emit(_: LaunchContext, x: Fragment, scratch: Value) -> tuple[Fragment, Fragment]:
        warp, lane = ptx.warp_and_lane(warps // 4)
        running = [ptx.integer(0)]
        for (value,) in ptx.elements(x):
            running.append(running[-1] + ptx.integer(value))
        in_warp = running[-1]
        for distance in (1, 2, 4, 8, 16):
            in_warp += (lane >= distance).select(ptx.shuffle_up(in_warp, distance), ptx.integer(0))
        ptx.barrier(warps // 4)
        ptx.asm("@$2 st.shared.b32 [$0], $1;", ptx.address(scratch, warp), in_warp, lane == 31)
        ptx.barrier(warps // 4)
        before = in_warp - running[-1]
        total = ptx.integer(0)
        for other in range(warps):
            part = ptx.integer(
                ptx.asm("ld.shared.b32 $0, [$1];", ptx.address(scratch, other), result_bits=32)
            )
            before = before + (warp > other).select(part, ptx.integer(0))
            total = total + part
        return ptx.assemble([before + own for own in running[:-1]], like=x, dtype=jnp.int32), total

    return emit(x, scratch)


def _fetch_row(
    to: Value,
    source: Value,
    row: Fragment,
    column: Fragment,
    pieces: int,
    steps: tuple[int, int],
    on: Fragment | None,
) -> None:
    """Starts this thread's copies of 16 bytes, from `source[row, column]` on.

    They are `steps` bytes apart in shared and in global memory, and are zeros where the row is negative or
    has ended. If `on` is given, it says whether to copy at all.
    """
    width = source.type.shape[1]
    columns = steps[1] // ptx.element_bytes(source)
    row_start = functools.partial(
        ptx.address, source, row=row.max(ptx.integer(0)), stride=ptx.row_stride(source)
    )
    start = row_start(column)
    for piece in range(pieces):
        exists, at, offset = row >= 0, start, piece * steps[1]
        if (piece + 1) * columns > width:  # A copy of no bytes still gets an address within the row.
            inside = column + piece * columns < width
            exists, at, offset = (
                exists & inside,
                row_start(inside.select(column + piece * columns, column * 0)),
                0,
            )
        size = exists.select(ptx.integer(16), ptx.integer(0))
        copy = f"cp.async.cg.shared.global [$0+{piece * steps[0]}], [$1+{offset}], 16, $2;"
        ptx.asm(copy if on is None else f"@$3 {copy}", to, at, size, *([] if on is None else [on]))


def fetch_rows(source: Ref, rows: Array, tile: Ref, widest_swizzle: int = 128) -> None:
    """Starts `tile[i] = source[rows[i]]`, or zeros where `rows[i] < 0`. `rows` is `[64]` in `PER_ROW`.

    `source` is `[n, 8 * m]` of 16 bits, in global memory, with any stride. `tile` is `swizzled`, and has up
    to 64 rows. If it is wider than `source`, the rest is zeros.
    """
    height, columns = tile.shape
    span = math.gcd(columns, widest_swizzle // 2)
    swizzle = plgpu.RefType((plgpu.TilingTransform((8, span)), plgpu.SwizzleTransform(2 * span)))

    @_inline((READ_ONLY, PER_ROW, swizzle))
    def emit(_: LaunchContext, source: Value, rows: Fragment, tile: Value) -> None:
        # The tile is made of pieces of 8 rows of `span`, in which a 16-byte chunk is XORed with the number of
        # its 128 bytes. The four threads that hold a row copy 64 bytes of it at a time.
        warp, lane = ptx.warp_and_lane()
        in_piece = lane // 4 * span
        for band, (row,) in enumerate(ptx.elements(rows)):
            first_piece = (warp * 2 + band) * ptx.row_stride(tile)
            on = warp * 16 + band * 8 < height if height < 64 else None
            for half in range(span // 32):
                # Odd rows take their halves in the other order, for the banks.
                chunk = lane % (span // 8) ^ (half * 4)
                to = ptx.address(tile, first_piece + in_piece + (chunk ^ (in_piece // 64)) * 8)
                _fetch_row(
                    to, source, ptx.integer(row), chunk * 8, columns // span, (16 * span, 2 * span), on
                )

    emit(source, plgpu.layout_cast(rows, PER_ROW), tile)


def fetch_plain_rows(source: Ref, rows: Array, tile: Ref) -> None:
    """Like `fetch_rows`, for any type in rows of a multiple of 16 bytes, into a tile with no swizzle."""
    height, columns = tile.shape
    per_chunk = 16 // source.dtype.itemsize

    @_inline((READ_ONLY, PER_ROW, _WRITABLE))
    def emit(_: LaunchContext, source: Value, rows: Fragment, tile: Value) -> None:
        warp, lane = ptx.warp_and_lane()
        column = lane % 4 * per_chunk
        for band, (row,) in enumerate(ptx.elements(rows)):
            on = warp * 16 + band * 8 < height if height < 64 else None
            to = ptx.address(tile, column, row=warp * 16 + band * 8 + lane // 4, stride=columns)
            _fetch_row(to, source, ptx.integer(row), column, columns // per_chunk // 4, (64, 64), on)

    emit(source, plgpu.layout_cast(rows, PER_ROW), tile)


def fetch_narrow_rows(source: Ref, rows: Array, tile: Ref) -> None:
    """Like `fetch_rows`, for fp8 rows as long as the tile's 64. They fill half of it until `widen_rows`."""
    columns = tile.shape[1]

    @_inline((READ_ONLY, PER_ROW, _SWIZZLED))
    def emit(_: LaunchContext, source: Value, rows: Fragment, tile: Value) -> None:
        lane = ptx.warp_and_lane()[1]
        for (row,), places in zip(ptx.elements(rows), codes.own_chunks(tile), strict=True):
            _fetch_row(places[0], source, ptx.integer(row), lane % 4 * 16, columns // 64, (1024, 64), None)

    emit(source, plgpu.layout_cast(rows, PER_ROW), tile)


def widen_rows(tile: Ref, stored: DTypeLike) -> None:
    """Turns the fp8 that this thread's `fetch_narrow_rows` has landed into float16, in place."""
    pieces = tile.shape[1] // 64

    @_inline((_SWIZZLED,))
    def emit(_: LaunchContext, tile: Value) -> None:
        for offset in range(0, pieces * 1024, 1024):
            places = list(codes.own_chunks(tile))
            load = f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];"
            landed = [ptx.asm_with_results(load, 4, first) for first, _ in places]
            for words, chunks in zip(landed, places, strict=True):
                wide = [x for word in words for x in codes.float16_pairs(word, stored)]
                for i, chunk in enumerate(chunks):
                    ptx.asm(
                        f"st.shared.v4.b32 [$0+{offset}], {{$1, $2, $3, $4}};",
                        chunk,
                        *wide[4 * i : 4 * i + 4],
                    )

    emit(tile)


def fetch_codes(table: ScaledTable, rows: Array, tile: Ref, first: int = 0) -> None:
    """Like `fetch_rows`, from channel `first` into `[terms, rows, lanes]`. `widen_codes` must follow."""
    sources = [x for x in (table.codes, table.scales) if x is not None]
    terms = [tile.at[term] for term in range(tile.shape[0])]

    @_inline((PER_ROW, *[READ_ONLY] * len(sources), *[_SWIZZLED] * len(terms)))
    def emit(_: LaunchContext, rows: Fragment, *refs: Value) -> None:
        with _own_rows(table.layout, tile.shape, first, refs[len(sources) :]) as shares:
            for own, (row,) in zip(shares, ptx.elements(rows), strict=True):
                own.fetch(refs[0], None if table.scales is None else refs[1], ptx.integer(row))

    emit(plgpu.layout_cast(rows, PER_ROW), *sources, *terms)


def widen_codes(layout: CodeLayout, tile: Ref, converts_fp8: bool, first: int = 0) -> None:
    """Turns what this thread's `fetch_codes` has landed into the terms of its real values, in place."""
    terms = [tile.at[term] for term in range(tile.shape[0])]

    @_inline([_SWIZZLED] * len(terms))
    def emit(_: LaunchContext, *refs: Value) -> None:
        with _own_rows(layout, tile.shape, first, refs) as shares:
            for own in shares:
                own.widen(converts_fp8)

    emit(*terms)


@contextlib.contextmanager
def _own_rows(
    layout: CodeLayout, shape: tuple[int, ...], first: int, terms: Sequence[Value]
) -> Iterator[list[codes.OwnRow]]:
    """Gives this thread's two rows of a tile. The warps that have none in a short tile skip the block."""
    _, height, width = shape
    has_rows = ptx.warp_and_lane()[0] * 16 < height
    with mgpu.when(has_rows.registers.item()) if height < 64 else contextlib.nullcontext():
        channels = range(first, first + width, codes.PIECE)
        yield [codes.OwnRow(layout, channels, x) for x in zip(*map(codes.own_chunks, terms), strict=True)]


def end_group_of_fetches() -> None:
    """Closes a group of this thread's fetches, which `wait_for_own_fetches` counts as one."""
    _inline(())(lambda _: ptx.asm("cp.async.commit_group;"))()


def wait_for_own_fetches(but_groups: int = 0) -> None:
    """Waits for this thread's fetches, but for its latest groups."""
    wait = f"cp.async.wait_group {but_groups};" if but_groups else "cp.async.wait_all;"
    _inline(())(lambda _: ptx.asm(wait))()


def accumulate_onto(accumulator: Ref, start: Array) -> Callable[[], Array]:
    """Has wgmma add to `start`. The result waits for all products, and returns their sum."""
    accumulator[...] = start
    return lambda: accumulator[...]


def mma(total: Array, a: Sequence[Tile | Array], b: Tile) -> Array:
    """Returns `total + sum(a) @ b`. `total`, and `a`'s terms if they are in registers, are in `MATRIX`."""
    depth = b.shape[0]
    tiles = [x for x in a if isinstance(x, Tile) and not x.transposed]
    if depth <= _DEEPEST or not (tiles and b.transposed):
        return _unrolled_mma(total, a, b)
    size = next(n for n in (192, 128, 64) if depth % n == 0)

    def add(i: Array, total: Array) -> Array:
        *left, right = (x._replace(ref=x.ref.at[:, pl.ds(i * size, size)]) for x in (*tiles, b))
        return _unrolled_mma(total, left, right)

    return lax.fori_loop(0, depth // size, add, total)


def _unrolled_mma(total: Array, a: Sequence[Tile | Array], b: Tile) -> Array:
    left_types = [_SWIZZLED if isinstance(x, Tile) else MATRIX for x in a]

    @_inline((MATRIX, _SWIZZLED, *left_types), total, MATRIX)
    def emit(_: LaunchContext, total: Fragment, right: Value, *left: Any) -> Fragment:
        terms = [
            Blocks(given, is_left=True, transposed=x.transposed) if isinstance(x, Tile) else given
            for x, given in zip(a, left, strict=True)
        ]
        blocks = Blocks(right, is_left=False, transposed=b.transposed, first_column=b.columns.start or 0)
        return multiply(total, terms, blocks, b.shape[0], b.ref.dtype)

    return emit(total, b.ref, *(x.ref if isinstance(x, Tile) else plgpu.layout_cast(x, MATRIX) for x in a))


def _for_pairs(ref: Ref, rows: Array, values: Array, instruction: str) -> None:
    """Emits `instruction` for each two neighbours of `values`, `[64, n]` in `MATRIX`.

    In it `{at}` and `{next}` are their places in `ref`, `$1` and `$2` are their bits, and `$3` is whether
    their row is not -1.
    """
    size = ref.dtype.itemsize

    @_inline((_WRITABLE, PER_ROW, MATRIX))
    def emit(_: LaunchContext, ref: Value, rows: Fragment, values: Fragment) -> None:
        lane = ptx.warp_and_lane()[1]
        stride = ptx.row_stride(ref)
        own = [ptx.integer(row) for (row,) in ptx.elements(rows)]
        starts = [ptx.address(ref, lane % 4 * 2, row=row, stride=stride) for row in own]
        bits = [ptx.as_bits(value) for (value,) in ptx.elements(values)]
        for pair in range(len(bits) // 2):  # Down the thread's two rows, and then 8 columns on.
            offset = pair // 2 * 8 * size
            text = instruction.replace("{at}", f"[$0+{offset}]").replace("{next}", f"[$0+{offset + size}]")
            ptx.asm(text, starts[pair % 2], *bits[2 * pair : 2 * pair + 2], own[pair % 2] >= 0)

    emit(ref, plgpu.layout_cast(rows, PER_ROW), plgpu.layout_cast(values, MATRIX))


def store_rows(
    ref: Ref, rows: Array, values: Array, layout: RegisterLayout = MATRIX, first_column: Index = 0
) -> None:
    """Sets `ref[rows] = values` in global memory, but for rows of -1. Other blocks may set other rows.

    In `MATRIX` a row has a multiple of 32 values, and `ref` any stride. In other layouts `ref` is contiguous,
    and `values` may be a part of each row, from `first_column` on.
    """
    if layout is not MATRIX:
        at = rows = plgpu.layout_cast(lax.broadcast_in_dim(rows, values.shape, [0]), layout)
        if values.ndim == 2:
            column = first_column + plgpu.broadcasted_iota(jnp.int32, values.shape, 1, layout=layout)
            at = rows * ref.shape[1] + column
        scatter(ref, at, values, layout, rows >= 0)
        return
    if ref.dtype.itemsize != 2:
        _for_pairs(ref, rows, values, f"@$3 st.global.v2.b{8 * ref.dtype.itemsize} {{at}}, {{$1, $2}};")
        return

    @_inline((_WRITABLE, PER_ROW, MATRIX))
    def emit(_: LaunchContext, ref: Value, rows: Fragment, values: Fragment) -> None:
        # Four threads would fill only half a sector with their pairs, so each first collects 16 bytes.
        lane = ptx.warp_and_lane()[1]
        pairs = ptx.words(values)
        for band, (row,) in enumerate(ptx.elements(rows)):
            start = ptx.address(ref, lane % 4 * 8, row=row, stride=ptx.row_stride(ref))
            for first in range(0, len(pairs), 8):
                store = f"@$5 st.global.v4.b32 [$0+{8 * first}], {{$1, $2, $3, $4}};"
                own = ptx.transpose_in_quad(pairs[first + band : first + 8 : 2])
                ptx.asm(store, start, *own, ptx.integer(row) >= 0)

    emit(ref, plgpu.layout_cast(rows, PER_ROW), plgpu.layout_cast(values, MATRIX))


def add_pairs(total: Ref, rows: Array, values: Array, portable: bool) -> None:
    """Does `total[rows] += values` atomically. `values` is `[64, n]` in `MATRIX`.

    Every row must exist, since ptxas would put a branch around each atomic that has a predicate. Integers
    have no vector atomics, so two go as one of 64 bits. Read their sums with `separate_pairs`. Floats have
    them from Hopper on, so a `portable` kernel adds each by itself.
    """
    if total.dtype == jnp.float32 and not portable:
        _add_quads(total, rows, values)
        return
    pack = "{ .reg .b32 hi; .reg .b64 both; shr.s32 hi, $1, 31; add.s32 hi, hi, $2; mov.b64 both, {$1, hi};"
    add_integers = "red.global.add.u64 {at}, both; }"
    add_floats = "red.global.add.f32 {at}, $1; red.global.add.f32 {next}, $2;"
    _for_pairs(total, rows, values, add_floats if total.dtype == jnp.float32 else f"{pack} {add_integers}")


def _add_quads(total: Ref, rows: Array, values: Array) -> None:
    """Neighbouring lanes swap a pair of each 16 columns, and then each adds four floats at once."""

    @_inline((_WRITABLE, PER_ROW, MATRIX))
    def emit(_: LaunchContext, total: Value, rows: Fragment, values: Fragment) -> None:
        lane = ptx.warp_and_lane()[1]
        bits = [ptx.integer(ptx.as_bits(value)) for (value,) in ptx.elements(values)]
        for band, (row,) in enumerate(ptx.elements(rows)):
            start = ptx.address(
                total, lane % 2 * 8 + lane % 4 // 2 * 4, row=row, stride=ptx.row_stride(total)
            )
            for first in range(0, len(bits), 8):
                own = (bits[first + 2 * band + i : first + 8 : 4] for i in range(2))
                (a, c), (b, d) = (ptx.swap_with_neighbour(left, right, 1) for left, right in own)
                ptx.asm(f"red.global.add.v4.f32 [$0+{8 * first}], {{$1, $2, $3, $4}};", start, a, b, c, d)

    emit(total, plgpu.layout_cast(rows, PER_ROW), plgpu.layout_cast(values, MATRIX))


def separate_pairs(sums: Array) -> Array:
    """Corrects `add_pairs`'s integers after the kernel: a negative first sum borrowed 1 from the second."""
    pairs = sums.reshape(*sums.shape[:-1], -1, 2)
    borrowed = jnp.where(pairs[..., :1] < 0, jnp.broadcast_to(jnp.arange(2, dtype=jnp.int32), pairs.shape), 0)
    return (pairs + borrowed).reshape(sums.shape)


def add_rows(total: Ref, rows: Array, first_column: int, columns: int, staging: Ref) -> None:
    """Starts `total[rows[i], first_column:][:columns] += staging[i, :columns]`, atomically.

    Negative rows are skipped. `total` is in global memory, `rows` is `[64]` in `PER_ROW`, and `staging` has
    been committed.
    """
    kind = "f32" if total.dtype == jnp.float32 else "s32"
    reduce = f"@$2 cp.reduce.async.bulk.global.shared::cta.bulk_group.add.{kind} [$0], [$1], {4 * columns};"
    total_stride = total.shape[1]
    staging_stride = staging.shape[1]

    @_inline((_WRITABLE, PER_ROW, READ_ONLY))
    def emit(_: LaunchContext, total: Value, rows: Fragment, staging: Value) -> None:
        # Four threads hold rows `r` and `r + 8`. The first sends one, and the second the other.
        warp, lane = ptx.warp_and_lane()
        upper, lower = (ptx.integer(row) for (row,) in ptx.elements(rows))
        row = (lane % 4 == 0).select(upper, lower)
        start = ptx.address(staging, (warp * 16 + lane % 2 * 8 + lane // 4) * staging_stride)
        to = ptx.address(total, first_column, row=row, stride=total_stride)
        ptx.asm(reduce, to, start, (lane % 4 < 2) & (row >= 0))
        ptx.asm("cp.async.bulk.commit_group;")

    emit(total, plgpu.layout_cast(rows, PER_ROW), staging)


def wait_for_staging() -> None:
    """Waits until every thread's `add_rows` has read its staging buffer."""
    _inline(())(lambda _: ptx.asm("cp.async.bulk.wait_group.read 0;"))()
    sync()


def wait_for_additions() -> None:
    """Waits until this thread's `add_rows` have reached global memory."""
    _inline(())(lambda _: ptx.asm("cp.async.bulk.wait_group 0;"))()
