"""RMSNorm and quantisation in one pass.

One grid step owns about 512K elements in whole rows, which stay in vector memory while the pipeline fetches
the next. It sweeps up to 64 rows at a time, eight registers a stride so that nothing spills: for the squares,
for the largest result if the scale is its own, and to round. A given scale and offset are folded into gamma
and beta beforehand. Each byte is read once and written once, so memory bandwidth bounds it as long as the
vector unit keeps up.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jaxops._core.args.norm import NormArgs, NormResults, NormSpec
from jaxops._core.config import config_for, setting
from jaxops._core.norm_steps import add, row_scale, sum_type
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES
from jaxops._core.rounding import round_to, saturate
from jaxops._core.sizes import floor_pow2, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, launch, refusal
from jaxops.pallas_kernels.tpu.lib.stored_order import stored_order

_WIDEST = 32768
_STRIDE_ELEMENTS = 8 * TPU_SUBLANES * TPU_LANES

State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Config:
    elements: int = setting(1 << 19, (1 << 18, 1 << 19, 1 << 20))


def support(spec: NormSpec, target: Target) -> Support:
    x = spec.terms[0]
    if x.shape[-1] > _WIDEST:
        return Support(f"rows of {x.shape[-1]} channels do not stay on the chip; the limit is {_WIDEST}")
    *outer, last = stored_order(x.shape, x.dtype)
    *above, rows = [x.shape[axis] for axis in outer] or [1]
    in_rows = last == x.ndim - 1 and (rows % TPU_SUBLANES == 0 or math.prod(above) == 1)
    drawback = None if in_rows else f"XLA would copy x, since it does not store {x.shape} as a list of rows"
    return Support(refusal(target, *(term.dtype for term in spec.terms)), drawback)


def quant_rms_norm(args: NormArgs, target: Target) -> NormResults:
    x = args.x
    num_rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    order = [*(axis for axis in stored_order(x.shape, x.dtype) if axis != x.ndim - 1), x.ndim - 1]
    terms = [
        term.transpose(order).reshape(num_rows, width) for term in (x, args.residual) if term is not None
    ]
    affine = _fold(args.gamma, args.beta, args.scale, args.offset)
    if args.scale is None:
        # The kernel forms `x * gain` first, which can overflow where the result does not.
        shrink = jnp.where(jnp.abs(affine[0]).max() > 2.0**60, jnp.float32(2.0**-66), 1)
        values, scales, total = _normalize(
            terms, [p * shrink for p in affine], args.eps, True, args.dtype, target
        )
        results = values, jax.tree.map(lambda scales: scales / shrink, scales), total
    else:
        results = _normalize(terms, affine, args.eps, False, args.dtype, target)

    def restore(flat: Array) -> Array:
        stored = flat.reshape(*(x.shape[axis] for axis in order[:-1]), -1)
        return stored.transpose([order.index(axis) for axis in range(x.ndim)])

    return jax.tree.map(restore, results)


def _fold(gamma: Array, beta: Array | None, scale: Array | None, offset: Array | None) -> list[Array]:
    """Folds the scale and the offset into a gain and, unless there is none, a bias, both float32 `[1, N]`."""
    gamma, beta, scale, offset = jax.tree.map(jnp.float32, (gamma, beta, scale, offset))
    if scale is not None:
        gamma, beta = jax.tree.map(lambda parameter: parameter / scale, (gamma, beta))
    if offset is not None:
        beta = offset if beta is None else beta + offset
    return [jnp.broadcast_to(p, gamma.shape)[None] for p in (gamma, beta) if p is not None]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Normalises one group of a step's rows."""

    band: pl.Slice
    terms: list[Ref]
    affine: list[Ref]
    values: Ref
    total: Ref | None
    waiting: Ref | None
    """The results before rounding, where they set their own scale."""

    def run(self, eps: Array) -> Array | None:
        """Writes the rows' results, and returns their scales if they find their own."""
        inverse_rms = lax.rsqrt(self.reduce(self.read_squares, jnp.add, jnp.sum) / self.values.shape[1] + eps)
        waiting = self.waiting
        dtype = self.values.dtype
        if waiting is None:
            self.write(lambda columns: saturate(self.normalize(columns, inverse_rms), dtype))
            return None

        def measure(columns: pl.Slice) -> Array:
            waiting[:, columns] = y = self.normalize(columns, inverse_rms)
            return jnp.abs(y)

        scale = row_scale(self.reduce(measure, jnp.maximum, jnp.max), dtype)
        inverse = 1 / scale
        self.write(lambda columns: waiting[:, columns] * inverse)
        return scale

    def read_squares(self, columns: pl.Slice) -> Array:
        x = self.terms[0][self.band, columns]
        if self.total is not None:
            self.total[self.band, columns] = x = add(x, self.terms[1][self.band, columns])
        return jnp.square(x.astype(jnp.float32))

    def normalize(self, columns: pl.Slice, inverse_rms: Array) -> Array:
        gain, *bias = (ref[:, columns] for ref in self.affine)
        x = (self.terms[0] if self.total is None else self.total)[self.band, columns]
        return sum(bias, x.astype(jnp.float32) * gain * inverse_rms)

    def write(self, in_range: Callable[[pl.Slice], Array]) -> None:
        def step(columns: pl.Slice, _: None) -> None:
            self.values[self.band, columns] = round_to(in_range(columns), self.values.dtype)

        self.sweep(step, None)
        if self.rest.size:
            step(self.rest, None)

    def reduce(
        self,
        read: Callable[[pl.Slice], Array],
        combine: Callable[[Array, Array], Array],
        across: Callable[[Array, int], Array],
    ) -> Array:
        """Returns each row's sum or maximum of values that are not negative."""
        zeros = jnp.zeros((self.band.size, self.stride), jnp.float32)
        found = across(self.sweep(lambda columns, so_far: combine(so_far, read(columns)), zeros), 1)[:, None]
        return combine(found, across(read(self.rest), 1)[:, None]) if self.rest.size else found

    def sweep(self, step: Callable[[pl.Slice, State], State], state: State) -> State:
        """Folds `step` over all columns but the `rest`, a stride at a time."""
        if self.stride == self.rest.start:
            return step(pl.ds(0, self.stride), state)

        def body(i: Array, state: State) -> State:
            return step(pl.ds(pl.multiple_of(i * self.stride, self.stride), self.stride), state)

        return lax.fori_loop(0, self.rest.start // self.stride, body, state, unroll=True)

    @property
    def stride(self) -> int:
        rows = round_up(int(self.band.size), TPU_SUBLANES)
        return min(floor_pow2(_STRIDE_ELEMENTS // rows), self.values.shape[1])

    @property
    def rest(self) -> pl.Slice:
        width = self.values.shape[1]
        return pl.ds(width - width % self.stride, width % self.stride)


def _normalize(
    terms: list[Array], affine: list[Array], eps: Array, dynamic: bool, dtype: DTypeLike, target: Target
) -> tuple[Array, Array | None, Array | None]:
    num_rows, width = terms[0].shape
    added = len(terms) > 1
    room = config_for(Config, target).elements // round_up(width, TPU_LANES)
    group = min(64 if room >= 64 else 32, num_rows)  # A tile of bytes has 32 rows.
    groups = min(floor_pow2(room // group), pl.cdiv(num_rows, group), 32)
    steps = pl.cdiv(num_rows, groups * group)

    def body(eps_ref: Ref, term_refs: list[Ref], affine_refs: list[Ref], *refs: Ref) -> None:
        values_ref, scale_ref, total_ref, waiting_ref = refs

        # Short rows are unrolled, so that one group's work hides the latency of another's reductions.
        @pl.loop(0, groups, unroll=width < 2048)
        def _(i: Array) -> None:
            band = pl.ds(pl.multiple_of(i * group, group) if groups > 1 else 0, group)
            scale = _Rows(band, term_refs, affine_refs, values_ref, total_ref, waiting_ref).run(eps_ref[0])
            if scale is not None:
                scale_ref[i] = scale.T  # A column would be padded to 128 lanes in memory.

    block = pl.BlockSpec((groups * group, width), lambda i, _: (i, 0))
    whole = pl.BlockSpec((1, width), lambda *_: (0, 0))
    per_row = pl.BlockSpec((groups, 1, group), lambda i, _: (i, 0, 0))
    values, scales, total = launch(
        body,
        name="quant_rms_norm",
        target=target,
        out_shape=(
            jax.ShapeDtypeStruct((num_rows, width), dtype),
            jax.ShapeDtypeStruct((steps * groups, 1, group), jnp.float32) if dynamic else None,
            jax.ShapeDtypeStruct((num_rows, width), sum_type(terms[0].dtype, terms[1].dtype))
            if added
            else None,
        ),
        parallel_axes=1,
        num_scalar_prefetch=1,
        grid=(steps,),
        in_specs=[[block] * len(terms), [whole] * len(affine)],
        out_specs=(block, per_row if dynamic else None, block if added else None),
        scratch_shapes=[pltpu.VMEM((group, width), jnp.float32) if dynamic else None],
    )(eps[None], terms, affine)
    return values, scales.reshape(-1)[:num_rows] if dynamic else None, total
