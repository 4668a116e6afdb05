"""The inputs of the sparse attention kernels, as tables of rows, and one unit's view of them."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec, filled_tiles
from jaxops._core.chunks import Chunk
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.interfaces import KeySource
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load
from jaxops.pallas_kernels.gpu.lib.tiles import (
    PER_ROW,
    Index,
    Ref,
    broadcast_along,
    div,
    move_support,
    rem,
)
from jaxops.pallas_kernels.gpu.sparse.geometry import SparseGeometry


def refusal(target: Target, spec: SparseSpec) -> str | None:
    if spec.rows >= 1 << 31:
        return f"{spec.rows} keys, counting each head's, are too many for 32-bit row numbers"
    return (
        move_support(target, spec.k_dtype).refusal
        or move_support(target, spec.v_dtype or spec.k_dtype).refusal
    )


def too_large(target: Target, spec: SparseSpec) -> str:
    sizes = f"keys of size {spec.dim}" + f" and values of size {spec.value_dim}" * (spec.value_dim > 0)
    return card_for(target).no_room(f"tiles of {spec.k_dtype} {sizes}") + " and its registers"


def without_empty_slots(logits: Array, slots: Array) -> Array:
    """Sets the columns of `[heads, slots]` logits to -inf where `slots`, in `PER_COLUMN`, is negative."""
    return logits + broadcast_along(jnp.where(slots >= 0, 0.0, jnp.float32(-jnp.inf)), logits.shape, 1)


class Tables(NamedTuple):
    """A kernel's operands, as tables from which it gathers rows."""

    q: Ref
    stored: list[Ref]
    """The keys, and the values if they are stored apart. Staged pages have one term, of their own type."""
    logit_scale: Ref
    """Each key head's scale, `[G]`."""
    boxes: list[Ref] | None = None
    """For TMA, `stored` again as `[terms, pieces, piece, token_stride, lanes]`."""

    @classmethod
    def of(cls, geometry: SparseGeometry, args: SparseAttentionArgs) -> "Tables":
        operands = geometry.operands
        return cls(
            geometry.table(geometry.by_unit(args.q), operands.q_terms),
            [geometry.table(x, operands.kv_terms) for x in (args.k, args.v) if x is not None],
            jnp.broadcast_to(args.scale, geometry.spec.groups),
        )


def in_parts(x: Array, parts: int, multiple: int, padding: int) -> Array:
    """Pads and reshapes `[b, t, ..., entries]` to `[b * t, parts, ..., a multiple]`."""
    x = pad_to(x, {-1: round_up(x.shape[-1], parts * multiple)}, padding)
    return jnp.moveaxis(x.reshape(-1, *x.shape[2:-1], parts, x.shape[-1] // parts), -2, 1)


class Lists(NamedTuple):
    """The slots of `n` consecutive queries, each cut into one or more parts.

    If each key head has a list of its own, every array but `origin` has an axis `G` after `parts`.
    """

    rows: Ref
    """Each entry's row in the first key head, counted from `origin[1]`, or -1: `[n, parts, entries]`."""
    tiles: Ref
    """The number of tiles that reach the last filled slot, `[n, parts]`."""
    origin: Ref
    """The first query, and the first row of the keys."""
    filled: Ref | None = None
    """If an entry is a piece of several slots, this has a bit for each slot, `[n, parts, words]`."""
    owners: Ref | None = None
    """If queries share a unit, this has a bit for each that chose the entry, like `rows`."""

    @classmethod
    def of(cls, rows: Array, parts: int = 1, origin: tuple[Index, Index] = (0, 0), piece: int = 1) -> "Lists":
        rows = in_parts(rows, parts, TILE // piece, -1)
        return cls(rows, filled_tiles(rows >= 0, TILE // piece), jnp.array(origin, jnp.int32))

    @classmethod
    def of_chunk(cls, args: SparseAttentionArgs, chunk: Chunk, parts: int = 1) -> "Lists":
        _, num_keys, num_groups, _ = args.k.shape
        indices = args.lists(chunk).keys()
        sequence = lax.broadcasted_iota(jnp.int32, indices.shape, 0)
        rows = jnp.where(
            (indices >= 0) & (indices < num_keys), (sequence * num_keys + indices) * num_groups, -1
        )
        first_sequence, first_query = chunk.corner
        return cls.of(
            rows,
            parts,
            (first_sequence * args.q.shape[1] + first_query, first_sequence * num_keys * num_groups),
        )


@dataclasses.dataclass(frozen=True)
class UnitWork(KeySource):
    """One part of one unit's slots, as a kernel sees it."""

    geometry: SparseGeometry
    tables: Tables
    lists: Lists
    item: Array

    @property
    def stored(self) -> list[Ref]:
        return self.tables.stored

    @property
    def place(self) -> tuple[Array, Array, Array]:
        """The query, counted from the lists' first, the part and the unit."""
        parts = self.lists.rows.shape[1]
        units = self.geometry.units
        return div(self.item, parts * units), rem(div(self.item, units), parts), rem(self.item, units)

    @property
    def group(self) -> Array:
        return div(self.place[2], self.geometry.head_tiles)

    @property
    def list_place(self) -> tuple[Array, ...]:
        """The place of its list in the arrays of `Lists`."""
        return (*self.place[:2], self.group) if self.geometry.spec.per_group else self.place[:2]

    @property
    def heads_place(self) -> Index:
        """The place of its heads along the first axis of `SparseGeometry.heads_shape`."""
        return self.place[2]

    def tiles(self, size: int = TILE) -> Array:
        return self.lists.tiles[self.list_place] * (TILE // size)

    def for_owners(self, tile: Index, x: Array, others: float, heads_axis: int = 0) -> Array:
        """Returns the `MATRIX` `x`, with `others` for the heads of sharers that did not choose this tile."""
        return x

    def load_slots(self, tile: Index, size: int = TILE, layout: RegisterLayout = PER_ROW) -> Array:
        """Loads a tile of `Lists.rows`, repeated to fill `PER_ROW`. Past the end it loads the last one."""
        own = self.lists.rows.at[self.list_place]
        first = jnp.minimum(tile, own.shape[0] // size - 1) * size
        if size < TILE and layout is PER_ROW:
            slot = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW) & (size - 1)
            return self.threads.gather(own, first + slot, PER_ROW)
        return load(own.at[pl.ds(first, size)], layout)

    def rows_of(self, slots: Array) -> Array:
        return self.rows_in_group(slots, self.lists.origin[1])

    def rows_in_group(self, slots: Array, origin: Index = 0) -> Array:
        return jnp.where(slots >= 0, slots + (origin + self.group * self.geometry.group_stride), -1)

    def heads(self, layout: RegisterLayout) -> tuple[Array, Array]:
        """Returns where each of 64 heads is at `heads_place`, and whether that head exists."""
        head = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=layout)
        return head, head < self.geometry.unit_heads

    def load_per_head(self, ref: Ref, layout: RegisterLayout, padding: float) -> Array:
        head, exists = self.heads(layout)
        return jnp.where(exists, self.threads.gather(ref, head, layout, exists), padding)

    def store_per_head(self, ref: Ref, values: Array) -> None:
        head, exists = self.heads(PER_ROW)
        self.threads.store_rows(ref, jnp.where(exists, head, -1), values, PER_ROW)

    def store_heads(self, ref: Ref, values: Array) -> None:
        """Sets `ref`, `[unit_heads, n]`, to the first rows of `values`."""
        head, exists = self.heads(PER_ROW)
        self.threads.store_rows(ref, jnp.where(exists, head, -1), values.astype(ref.dtype))

    def fetch_heads(self, table: Ref, buffer: Ref) -> None:
        """Starts to copy this unit's rows of the queries, or of a table like them."""
        places, size = self.geometry.heads_shape
        head, exists = self.heads(PER_ROW)
        first = ((self.lists.origin[0] + self.place[0]) * places + self.heads_place) * size
        for term in range(buffer.shape[0]):
            self.threads.fetch_rows(table.at[term], jnp.where(exists, first + head, -1), buffer.at[term])
