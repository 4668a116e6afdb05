"""The static sizes of range attention's two backward kernels."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._core.args.range_attention import RangeSpec
from jaxops._core.config import config_for
from jaxops._core.sizes import ceil_div, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Config
from jaxops.pallas_kernels.gpu.lib.card import BUFFER_GRAIN
from jaxops.pallas_kernels.gpu.lib.operands import Operands

ROWS = 64  # The resident rows of a warpgroup. A band has as many channels.
DLOGITS, WEIGHTS = 0, 1
"""A gradient sums these factors times the streamed side's first array, or its second."""
_WIDEST = 4  # The bands in one wgmma.
_STATISTICS_BYTES = 4 * BUFFER_GRAIN  # Each of the four has a buffer, which holds up to four stages.


class Piece(NamedTuple):
    """Some channels of one gradient, which are one accumulator."""

    result: int
    factors: tuple[int, ...]
    start: int
    stop: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)


class Side(NamedTuple):
    terms: int
    lanes: tuple[int, ...]
    """Of each array. Latent keys are only one."""

    def smem_bytes(self, rows: int) -> int:
        return 2 * self.terms * rows * sum(self.lanes)


@dataclasses.dataclass(frozen=True)
class PassPlan:
    operands: Operands
    resident: Side
    streamed: Side
    value_lanes: int
    height: int
    """The rows of a streamed tile."""
    stages: int
    parts: tuple[tuple[Piece, ...], ...]
    """The accumulators of each warpgroup that works on the same rows. Wide gradients take several."""
    row_tiles: int
    """The resident tiles in a block."""
    parts_together: int
    """The parts that one block does."""
    soft_cap: float | None
    finds_mean_key: bool = False
    """Whether each piece of `dq` has a second accumulator, for the same channels of the weights' mean key."""

    def without_gradients(self) -> "PassPlan":
        """The same walk with no accumulator. It finds only the sum of each row's logits' gradients."""
        return dataclasses.replace(self, parts=((),) * self.parts_together)

    @property
    def consumers(self) -> int:
        return self.row_tiles * self.parts_together

    @property
    def block_rows(self) -> int:
        return self.row_tiles * ROWS

    @property
    def blocks_for_parts(self) -> int:
        return len(self.parts) // self.parts_together

    @property
    def factor_terms(self) -> int:
        return max(self.resident.terms, self.streamed.terms)

    @property
    def exchanged(self) -> list[jnp.dtype]:
        """The types of the weights and of their gradient, if two warpgroups swap them."""
        weights = self.operands.dtype if self.factor_terms == 1 else jnp.dtype(jnp.float32)
        return [weights, jnp.dtype(jnp.float32)] if self.parts_together == 2 else []

    @property
    def swizzle(self) -> int:
        """In bytes. wgmma sums over a whole span at once, so that must fit in a streamed tile."""
        return 128 if self.operands.card.portable else min(128, 2 * self.height)

    @property
    def smem_bytes(self) -> int:
        ring = self.stages * self.streamed.smem_bytes(self.height) + _STATISTICS_BYTES
        exchange = ROWS * self.height * sum(dtype.itemsize for dtype in self.exchanged)
        return self.resident.smem_bytes(self.block_rows) + ring + exchange

    @property
    def resident_blocks(self) -> int | None:
        """The blocks on an SM. On Hopper the plan does not count them, but a block's own warpgroups."""
        card = self.operands.card
        return card.resident_blocks(self.smem_bytes) if card.portable else None


def choose_plans(spec: RangeSpec, target: Target) -> tuple[PassPlan, PassPlan] | None:
    """Returns the plans for `dq`, and for `dk` with `dv`, or None if one does not fit."""
    config = config_for(Config, target)
    # A gradient can be too small for float16.
    operands = Operands.of(
        target, spec.q_dtype, spec.k_dtype, spec.v_dtype or spec.k_dtype, allow_float16=False
    )
    lanes, value_lanes = round_up(spec.dim, ROWS), round_up(spec.value_dim, ROWS)
    queries = Side(operands.q_terms, (lanes, value_lanes))
    keys = Side(operands.kv_terms, (lanes,) if spec.v_dtype is None else (lanes, value_lanes))

    dq = _bands(0, (DLOGITS,), 0, lanes)
    if spec.v_dtype is None:
        dk = _bands(0, (DLOGITS, WEIGHTS), 0, value_lanes) + _bands(0, (DLOGITS,), value_lanes, lanes)
    else:
        dk = dq + _bands(1, (WEIGHTS,), 0, value_lanes)
    choose_for_queries = functools.partial(_choose, spec, operands, queries, keys, dq, spec.queries)
    of_queries = choose_for_queries(config.keys, config.stages)
    if of_queries and spec.q_dtype != jnp.float32:
        # It holds the weights beside their gradient, as the kernel for `dk` does, so a taller tile spills.
        with_mean = choose_for_queries(min(config.keys, ROWS), config.stages, finds_mean_key=True)
        # One more block would repeat two products, which is all that a walk to correct `delta` costs.
        if with_mean and with_mean.blocks_for_parts <= of_queries.blocks_for_parts:
            of_queries = with_mean
    of_keys = _choose(spec, operands, keys, queries, dk, spec.keys, ROWS, config.stages)
    return (of_queries, of_keys) if of_queries and of_keys else None


def _bands(result: int, factors: tuple[int, ...], start: int, stop: int) -> list[Piece]:
    return [Piece(result, factors, at, at + ROWS) for at in range(start, stop, ROWS)]


def _cut(bands: list[Piece], most: int) -> tuple[tuple[Piece, ...], ...]:
    """Deals the bands out to as few parts as can be, and joins neighbours."""
    parts = []
    for own in _batches(bands, ceil_div(len(bands), ceil_div(len(bands), most))):
        alike = (list(run) for _, run in itertools.groupby(own, lambda band: (band.result, band.factors)))
        joined = (batch for run in alike for batch in _batches(run, _WIDEST))
        parts.append(tuple(batch[0]._replace(stop=batch[-1].stop) for batch in joined))
    return tuple(parts)


def _batches(bands: list[Piece], size: int) -> list[list[Piece]]:
    return [bands[i : i + size] for i in range(0, len(bands), size)]


def _most_bands(height: int, factor_terms: int, portable: bool, is_capped: bool) -> int:
    """A band takes 32 registers of each thread. So do 64 columns of the two products, or of a slope."""
    for_products = height * (1 + factor_terms + is_capped) // 2
    return ((176 if portable else 192) - for_products) // 32


def _choose(
    spec: RangeSpec,
    operands: Operands,
    resident: Side,
    streamed: Side,
    bands: list[Piece],
    resident_rows: int,
    tallest: int,
    most_stages: int,
    finds_mean_key: bool = False,
) -> PassPlan | None:
    card = operands.card
    value_lanes, is_capped = round_up(spec.value_dim, ROWS), spec.soft_cap is not None
    plans = []
    for height in (64, 32, 16) if card.portable else (128, 64, 32):
        most = _most_bands(height, max(resident.terms, streamed.terms), card.portable, is_capped)
        most //= 2 if finds_mean_key else 1
        if height > tallest or most < 1:
            continue
        parts = _cut(bands, most)
        # On Hopper two warpgroups share each streamed tile, or L2 would bound the kernel.
        # They exchange products only without a cap, whose slope would be a third.
        pair = (1, 2) if len(parts) % 2 == 0 and not is_capped else (2 if resident_rows > ROWS else 1, 1)
        for shape in [(1, 1)] if card.portable else [pair, (1, 1)]:
            for stages in range(1, (2 if card.portable else most_stages) + 1):
                sizes = (value_lanes, height, stages, parts, *shape)
                plans.append(PassPlan(operands, resident, streamed, *sizes, spec.soft_cap, finds_mean_key))

    def merit(plan: PassPlan) -> tuple[int, ...]:
        """Each block does both products again, so few parts count for more than tall tiles."""
        at_once = plan.resident_blocks or plan.consumers
        return plan.stages > 1, -len(plan.parts), plan.height > 16, at_once, plan.height, plan.stages

    return max((x for x in plans if x.smem_bytes <= card.smem_bytes), key=merit, default=None)
