"""RMSNorm and quantisation in one pass.

A *band* is whole rows: one of 4096 channels or more, or several shorter ones, so that a thread holds 32 to
64 values. A block issues a band's 16-byte loads, and the rows wait in registers while their squares, and then
their largest results, are reduced. The part of a row beyond 8192 channels waits in shared memory. Each byte
is read once and written once, so memory bandwidth bounds it; several blocks per SM hide the reductions.

`gamma` and `beta` can have more bytes than a row. So where they fit in registers too, a block loads them
once and goes through many bands, and loads each band while it works on the one before.

Mosaic GPU has no masked load, so a ragged end is a tile that overlaps the one before. Its repeated channels
are left out of the squares, and its repeated results are written twice by one block, with the same bits.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.args.norm import NormArgs, NormResults, NormSpec
from jaxops._core.config import config_for, setting
from jaxops._core.norm_steps import add, row_scale, sum_type
from jaxops._core.rounding import fp8_bits, round_to, saturate
from jaxops._core.sizes import ceil_pow2, floor_pow2, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, launch, load, row_major_layout, store
from jaxops.pallas_kernels.gpu.lib.reductions import store_result, threads_per_row
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, keep, move_support, vector_length

_WIDEST = 32768
_WIDEST_IN_ONE_XLA_FUSION = 16384
_IN_REGISTERS = 8192
_CHUNK = 4096
_REGISTERS = 200  # Of a thread's 255, those for the parameters and two bands.
_BLOCKS_PER_SM = 6  # An SM holds two or three blocks that keep their parameters, so these are whole waves.
_PARAMETER_TYPES = ("float32", "bfloat16", "float16", "int8", "int32")


@dataclasses.dataclass(frozen=True)
class Config:
    elements: int = setting(32 * 128, (4096, 8192))


def support(spec: NormSpec, target: Target) -> Support:
    rows, width = math.prod(spec.terms[0].shape[:-1]), spec.terms[0].shape[-1]
    if width > _WIDEST:
        return Support(f"a row of {width} channels does not stay on the chip; the limit is {_WIDEST}")
    if rows >= 2**31:
        return Support(f"x has {rows} rows, and the kernel's indices are 32-bit")
    refusal = move_support(target, spec.terms[0].dtype).refusal
    if len(spec.terms) == 1 and not spec.dynamic and rows > 1 and width <= _WIDEST_IN_ONE_XLA_FUSION:
        return Support(refusal, "XLA also reads x once here, and no measurement shows the kernel ahead")
    return Support(refusal)


class _Blocking(NamedTuple):
    """How a band is divided among a block's threads, its registers and shared memory."""

    rows: int
    unit: int
    """The channels that one access by all of a row's threads covers."""
    vector: int
    width: int
    """The number of channels in a row."""
    chunks: int
    """This many of a row's first pieces of `_CHUNK` channels wait in shared memory."""

    @property
    def layout(self) -> RegisterLayout:
        return row_major_layout(self.rows, self.unit, self.vector)

    def pieces_in_registers(self) -> list[tuple[int, int, int]]:
        """Returns each piece's start and size, and how many of its channels the piece before has too."""
        start = self.chunks * _CHUNK
        rest = self.width % self.unit
        whole = [(start, self.width - rest - start, 0)]
        return whole + [(self.width - self.unit, self.unit, self.unit - rest)] * (rest > 0)

    @property
    def spans(self) -> list[pl.Slice]:
        return [pl.ds(start, size) for start, size, _ in self.pieces_in_registers()]

    def has_room_to_keep(self, parameters: int, loaded_bytes: int) -> bool:
        """Whether registers hold so many parameters, a band, and the next with so many bytes a channel."""
        channels = round_up(self.width, self.unit) // self.unit * self.vector
        values = max(channels, self.rows * round_up(self.width, self.unit) // 128)
        return not self.chunks and parameters * channels + values * (1 + loaded_bytes / 4) <= _REGISTERS


def _choose_blocking(num_rows: int, width: int, dtype: DTypeLike, elements: int) -> _Blocking:
    vector = vector_length(dtype, width)
    most_rows = floor_pow2(num_rows)
    # Eight threads read a whole cache line. With few rows, each is spread over as many threads as it fills.
    threads = threads_per_row(max(floor_pow2(width // 32), 8, 128 // most_rows), width // vector)
    block_rows = min(max(128 // threads, ceil_pow2(pl.cdiv(elements, width))), most_rows)
    chunks = pl.cdiv(max(width - _IN_REGISTERS, 0), _CHUNK)
    return _Blocking(block_rows, threads * vector, vector, width, chunks)


class _Refs(NamedTuple):
    """The kernel's refs. Those that a form of the norm does not have are None."""

    x: Ref
    residual: Ref
    gamma: Ref
    beta: Ref
    scale: Ref
    offset: Ref
    eps: Ref
    values: Ref
    row_scale: Ref
    total: Ref
    """The sum of `x` and the residual."""
    waiting: Ref | None = None


_Loaded = list[list[Array]]
"""For some spans of a band: the tiles of `x`, and then those of any residual."""


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Normalises the rows in `band`."""

    blocking: _Blocking
    refs: _Refs
    band: pl.Slice
    dtype: DTypeLike
    kept: Mapping[tuple[str, Index], Array] = dataclasses.field(default_factory=dict)
    """The parameters that are in registers already, by their name and first channel."""

    def keeping_parameters(self) -> "_Rows":
        kept = {
            (name, columns.start): self.load_parameter(name, columns)
            for name in ("gamma", "beta", "scale", "offset", "eps")
            if getattr(self.refs, name) is not None
            for columns in self.blocking.spans
        }
        return dataclasses.replace(self, kept=kept)

    def run(self, loaded: _Loaded | None = None) -> None:
        """`loaded` has the pieces that stay in registers, if they were asked for earlier."""
        squares, held = self.read(loaded)
        inverse_rms = lax.rsqrt(squares / self.blocking.width + self.parameter("eps", self.blocking.spans[0]))
        held = [(columns, self.normalize(columns, tile, inverse_rms)) for columns, tile in held]

        def waiting_chunk(i: Array) -> tuple[pl.Slice, Array]:
            columns = pl.ds(i * _CHUNK, _CHUNK)
            assert self.refs.waiting is not None
            tile = self.load(self.refs.waiting, slice(None), columns).astype(jnp.float32)
            return columns, self.normalize(columns, tile, inverse_rms)

        inverse = None
        if self.refs.row_scale is not None:
            abs_max = functools.reduce(jnp.maximum, [jnp.abs(y).max(1) for _, y in held])
            abs_max = self.over_chunks(
                lambda i, abs_max: jnp.maximum(abs_max, jnp.abs(waiting_chunk(i)[1]).max(1)), abs_max
            )
            scale = row_scale(abs_max, self.dtype)
            store_result(self.refs.row_scale.at[self.band], scale)
            inverse = 1 / scale
        for columns, y in held:
            self.write(columns, y, inverse)
        self.over_chunks(lambda i, _: self.write(*waiting_chunk(i), inverse), None)

    def read(self, loaded: _Loaded | None) -> tuple[Array, list[tuple[pl.Slice, Array]]]:
        """Returns each row's sum of squares, and the pieces that stay in registers."""

        def read_chunk(i: Array, squares: Array) -> Array:
            spans = [pl.ds(i * _CHUNK, _CHUNK)]
            (tile,) = self.summed(spans, self.fetch(spans))
            assert self.refs.waiting is not None
            store(self.refs.waiting.at[:, pl.ds(i * _CHUNK, _CHUNK)], tile)
            return squares + jnp.square(tile.astype(jnp.float32)).sum(1)

        layout = self.blocking.layout
        register_pieces = self.blocking.pieces_in_registers()
        squares = plgpu.layout_cast(jnp.zeros(self.blocking.rows, jnp.float32), layout.reduce(1))
        squares = self.over_chunks(read_chunk, squares)
        held = []
        spans = self.blocking.spans
        tiles = self.summed(spans, loaded or self.fetch(spans))
        for columns, (_, _, repeated), tile in zip(spans, register_pieces, tiles, strict=True):
            tile = tile.astype(jnp.float32)
            held.append((columns, tile))
            if repeated:
                channel = plgpu.broadcasted_iota(jnp.int32, tile.shape, 1, layout=layout)
                tile = keep(channel >= repeated, tile)
            squares += jnp.square(tile).sum(1)
        return squares, held

    def fetch(self, spans: list[pl.Slice]) -> _Loaded:
        """All the loads come first, so that no store holds one up."""
        terms = (ref for ref in (self.refs.x, self.refs.residual) if ref is not None)
        return [[self.load(ref, self.band, columns) for columns in spans] for ref in terms]

    def summed(self, spans: list[pl.Slice], loaded: _Loaded) -> list[Array]:
        """Returns tiles of `x`, or of its sum with the residual, which it also writes."""
        if self.refs.residual is None:
            return loaded[0]
        tiles = list(map(add, *loaded))
        for columns, tile in zip(spans, tiles, strict=True):
            store_result(self.refs.total.at[self.band, columns], tile)
        return tiles

    def normalize(self, columns: pl.Slice, x: Array, inverse_rms: Array) -> Array:
        # In this order, since `x * gamma` can overflow where `y` does not.
        y = x * self.broadcast_along(inverse_rms, 0, columns) * self.parameter("gamma", columns)
        return y if self.refs.beta is None else y + self.parameter("beta", columns)

    def write(self, columns: pl.Slice, y: Array, row_inverse: Array | None) -> None:
        if row_inverse is not None:
            y *= self.broadcast_along(row_inverse, 0, columns)
        else:
            scale = self.parameter("scale", columns)
            y *= scale if scale.ndim else 1 / scale  # One for each channel comes inverted.
            if self.refs.offset is not None:
                y += self.parameter("offset", columns)
            y = saturate(y, self.dtype)
        values = round_to(y, self.dtype) if self.refs.values.dtype == self.dtype else fp8_bits(y)
        store_result(self.refs.values.at[self.band, columns], values)

    def over_chunks(self, step: Callable[[Array, Any], Any], state: Any) -> Any:
        return lax.fori_loop(0, self.blocking.chunks, step, state) if self.blocking.chunks else state

    def load(self, ref: Ref, rows: slice | pl.Slice, columns: pl.Slice) -> Array:
        return load(ref.at[rows, columns], self.blocking.layout)

    def load_parameter(self, name: str, columns: pl.Slice) -> Array:
        ref = getattr(self.refs, name)
        values = ref[0] if ref.shape == (1,) else load(ref.at[columns], self.blocking.layout.reduce(0))
        return values.astype(jnp.float32)

    def parameter(self, name: str, columns: pl.Slice) -> Array:
        values = self.kept[name, columns.start] if self.kept else self.load_parameter(name, columns)
        return self.broadcast_along(values, 1, columns) if values.ndim else values

    def broadcast_along(self, vector: Array, axis: int, columns: pl.Slice) -> Array:
        tile = lax.broadcast_in_dim(vector, (self.blocking.rows, columns.size), [axis])
        return plgpu.layout_cast(tile, self.blocking.layout)


def _run_bands(rows: _Rows, band: Callable[[Array], pl.Slice], first: Array, end: Array) -> None:
    """Normalises the bands `[first, end)`. `rows` are the first's."""
    spans = rows.blocking.spans
    loaded = rows.fetch(spans)
    rows = rows.keeping_parameters()

    def step(i: Array, loaded: _Loaded) -> _Loaded:
        following = dataclasses.replace(rows, band=band(i + 1))
        ahead = lax.cond(i + 1 < end, lambda: following.fetch(spans), lambda: loaded)
        dataclasses.replace(rows, band=band(i)).run(loaded)
        return ahead

    lax.fori_loop(first, end, step, loaded)


def quant_rms_norm(args: NormArgs, target: Target) -> NormResults:
    x = args.x
    num_rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    held_type = x.dtype if args.residual is None else sum_type(x.dtype, args.residual.dtype)
    blocking = _choose_blocking(num_rows, width, x.dtype, config_for(Config, target).elements)
    card = card_for(target)
    converts_to_fp8 = card.converts_fp8 and blocking.vector > 1
    per_channel = sum(p is not None and p.size > 1 for p in (args.gamma, args.beta, args.scale, args.offset))
    loaded_bytes = sum(term.dtype.itemsize for term in (x, args.residual) if term is not None)
    blocks = bands = num_rows // blocking.rows
    if per_channel and blocking.has_room_to_keep(per_channel, loaded_bytes):
        blocks = min(bands, _BLOCKS_PER_SM * card.multiprocessors)

    def body(*refs: Ref) -> None:
        named = _Refs(*jax.tree.unflatten(tree, refs))
        block = lax.axis_index("block")
        first, end = (b * (bands // blocks) + jnp.minimum(b, bands % blocks) for b in (block, block + 1))
        is_ragged = num_rows % blocking.rows > 0
        if is_ragged:
            end = jnp.where(block == blocks - 1, end + 1, end)

        def band(i: Array) -> pl.Slice:
            return pl.ds(jnp.minimum(i * blocking.rows, num_rows - blocking.rows), blocking.rows)

        rows = _Rows(blocking, named, band(first), args.dtype)
        if blocks < bands:
            _run_bands(rows, band, first, end)
        elif is_ragged:
            pl.loop(first, end)(lambda i: dataclasses.replace(rows, band=band(i)).run())
        else:
            rows.run()

    flat = jax.tree.map(lambda a: a.reshape(num_rows, width), (x, args.residual))
    scale = args.scale
    if scale is not None and scale.size > 1:
        scale = 1 / scale.astype(jnp.float32)
    parameters = [
        p if p is None or p.dtype.name in _PARAMETER_TYPES else p.astype(jnp.float32)
        for p in (args.gamma, args.beta, scale, args.offset)
    ]
    inputs = (*flat, *parameters, args.eps[None])
    outputs = (
        jax.ShapeDtypeStruct((num_rows, width), args.dtype if converts_to_fp8 else jnp.int8),
        jax.ShapeDtypeStruct((num_rows,), jnp.float32) if scale is None else None,
        None if args.residual is None else jax.ShapeDtypeStruct((num_rows, width), held_type),
    )
    scratch = [plgpu.SMEM((1, blocking.chunks * _CHUNK), held_type)] * (blocking.chunks > 0)
    tree = jax.tree.structure((*inputs, *outputs, *[0] * len(scratch)))
    kernel = launch(
        body,
        name="quant_rms_norm",
        target=target,
        blocks=blocks,
        out_type=jax.tree.leaves(outputs),
        scratch_types=scratch,
        auto_barriers=False,
        reduction_bytes=512,
    )
    values, scales, total = jax.tree.unflatten(jax.tree.structure(outputs), kernel(*jax.tree.leaves(inputs)))
    values = lax.bitcast_convert_type(values, args.dtype)
    return jax.tree.map(lambda a: a.reshape(*x.shape[:-1], -1), (values, scales, total))
