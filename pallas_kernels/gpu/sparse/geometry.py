"""The static sizes of the sparse attention kernels."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxops._core.args.sparse import SparseSpec
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.geometry import TILE, Stored, TileGeometry, paged_operands
from jaxops.pallas_kernels.gpu.lib.operands import Operands
from jaxops.pallas_kernels.gpu.lib.softmax import in_base_2

_MOST_SHARERS = 16
# Sharers keep a tile's sums apart from the running ones, and wider heads leave no registers for that.
_SHARED_LANES, _SHARED_VALUE_LANES = 192, 128


@dataclasses.dataclass(frozen=True)
class SparseGeometry(TileGeometry):
    """The padded sizes of a call, and the conversions between its arrays and the kernels' tables."""

    spec: SparseSpec
    group_stride: int = 1
    """The number of rows from a token's key in one head to its key in the next."""
    token_stride: int = 1
    """The number of rows from a token's key to the next token's, within a piece."""
    piece: int = 1
    """The slots of one entry in a kernel's lists. It divides a block, a page and a tile."""
    sharers: int = 1
    """The number of queries in one unit. A kernel counts them as one."""

    @classmethod
    def of(
        cls,
        target: Target,
        spec: SparseSpec,
        page_rows: int | None = None,
        allow_float16: bool = True,
        scaled: bool = False,
    ) -> "SparseGeometry":
        arrays = ((spec.dim, spec.k_dtype), (spec.value_dim, spec.v_dtype))
        stored = tuple(Stored(round_up(dim, TILE), dtype) for dim, dtype in arrays if dtype is not None)
        if page_rows:
            operands = paged_operands(target, spec.q_dtype, stored, may_share_queries=True, scaled=scaled)
        else:  # Keys that are not paged are converted beforehand.
            operands = Operands.of(target, spec.q_dtype, stored[0].dtype, stored[-1].dtype, allow_float16)
            operands = dataclasses.replace(operands, staged=False)
        return cls(
            operands=operands,
            stored=stored,
            value_lanes=round_up(spec.value_dim, TILE),
            spec=spec,
            group_stride=page_rows or 1,
            token_stride=1 if page_rows else spec.groups,
            piece=math.gcd(spec.block_size, TILE, page_rows or 0),
        )

    def shared_among(self, queries: int) -> "SparseGeometry":
        """Returns the geometry for sequences of so many queries, in which neighbours may share a unit."""
        if self.piece < TILE or self.lanes > _SHARED_LANES or self.value_lanes > _SHARED_VALUE_LANES:
            return self
        return dataclasses.replace(self, sharers=max(min(TILE // self.spec.ratio, queries, _MOST_SHARERS), 1))

    @property
    def soft_cap(self) -> float | None:
        """In base 2."""
        return in_base_2(self.spec.soft_cap)

    @property
    def head_tiles(self) -> int:
        return pl.cdiv(self.spec.ratio, TILE)

    @property
    def units(self) -> int:
        """The number of units in one query."""
        return self.spec.groups * self.head_tiles

    @property
    def unit_heads(self) -> int:
        return pl.cdiv(self.spec.ratio, self.head_tiles) * self.sharers

    @property
    def heads_shape(self) -> tuple[int, int]:
        """The axes that `by_unit` gives the heads. Those of sharers stay in order, so that none is copied."""
        return (self.units, self.unit_heads) if self.sharers == 1 else (1, self.units * self.unit_heads)

    def by_unit(self, x: Array) -> Array:
        """Reshapes `[B, T, H, ...]` to `[n, *heads_shape, ...]`, with padding."""
        if self.sharers > 1:
            return pad_to(x, {1: round_up(x.shape[1], self.sharers)}).reshape(
                -1, *self.heads_shape, *x.shape[3:]
            )
        grouped = x.reshape(-1, self.spec.groups, self.spec.ratio, *x.shape[3:])
        padded = pad_to(grouped, {2: self.head_tiles * self.unit_heads})
        return padded.reshape(-1, self.units, self.unit_heads, *x.shape[3:])

    def by_head(self, x: Array, like: tuple[int, ...]) -> Array:
        """Undoes `by_unit`, for queries whose shape begins as `like` does, with `[B, T]`."""
        if self.sharers > 1:
            return x.reshape(like[0], -1, self.spec.groups * self.spec.ratio, *x.shape[3:])[:, : like[1]]
        grouped = x.reshape(len(x), self.spec.groups, -1, *x.shape[3:])
        return grouped[:, :, : self.spec.ratio].reshape(*like[:2], -1, *x.shape[3:])

    def units_apart(self, x: Array) -> Array:
        """Turns `[n, *heads_shape]` into `[n, units, unit_heads]`."""
        if self.sharers == 1:
            return x
        return x.reshape(len(x), self.sharers, self.units, -1).swapaxes(1, 2).reshape(len(x), self.units, -1)

    def units_together(self, x: Array) -> Array:
        """Undoes `units_apart`."""
        if self.sharers == 1:
            return x
        return x.reshape(len(x), self.units, self.sharers, -1).swapaxes(1, 2).reshape(len(x), 1, -1)

    def table(self, x: Array, terms: int) -> Array:
        """Turns `[..., channels]` into a table of 16-bit terms, `[terms, rows, lanes]`."""
        rows = pad_to(x.reshape(-1, x.shape[-1]), {1: round_up(x.shape[-1], TILE)})
        return jnp.stack(self.operands.split_outside_kernel(rows, terms))
