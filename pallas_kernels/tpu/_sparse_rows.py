"""How the sparse kernels gather a query's keys: one DMA a slot, from HBM into a tile in vector memory.

A DMA moves whole 32-bit words, and a word of a narrower type holds several consecutive tokens. So a slot
fetches the row of words that its token is in, and the tile is unpacked afterwards.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._pool import TPU_LANES, TPU_SUBLANES, PageLayout
from jaxops._sizes import ceil_pow2, floor_pow2, pad_to, round_up
from jaxops._sparse_problem import Heads, Sparse, filled_tiles
from jaxops._target import Target
from jaxops.pallas_kernels.tpu._compat import HBM, Ref, launch, refusal
from jaxops.pallas_kernels.tpu._tiles import div

_TILE_ELEMENTS = 1 << 18  # 1 MiB of words.
_MOST_ELEMENTS = 1 << 13  # Of one token, or of one query's 128 heads.
_MOST_SLOTS = 1 << 14  # Two copies of a query's pages and rows are in scalar memory.


def _lanes(channels: int) -> int:
    return round_up(channels, TPU_LANES)


def sparse_refusal(target: Target, heads: Heads) -> str | None:
    if heads.slots > _MOST_SLOTS:
        return f"{heads.slots} slots do not fit in scalar memory; the limit is {_MOST_SLOTS}"
    width = _lanes(heads.dim) + _lanes(heads.value_dim)
    if heads.groups * width * max(heads.ratio, TPU_LANES) > _MOST_ELEMENTS * TPU_LANES:
        return f"{heads.groups} groups of {heads.ratio} heads of size {heads.dim} do not fit in vector memory"
    return refusal(target, heads.q_dtype, heads.k_dtype, heads.v_dtype or heads.k_dtype)


@dataclasses.dataclass(frozen=True)
class Geometry:
    heads: Heads
    layouts: Sequence[PageLayout]
    """Of the pools that are read: one, or the keys' and the values'."""
    value_lanes: slice
    """Where the values are in the last pool."""
    tile: int
    interpret: bool

    @classmethod
    def of(
        cls, heads: Heads, layouts: Sequence[PageLayout], value_lanes: slice, target: Target
    ) -> "Geometry":
        most = floor_pow2(_TILE_ELEMENTS // (heads.groups * sum(x.lanes for x in layouts)))
        tile = max(min(most, ceil_pow2(heads.slots), 512), TPU_LANES)
        return cls(heads, layouts, value_lanes, TPU_SUBLANES if target.interpret else tile, target.interpret)

    @property
    def rows(self) -> int:
        """The heads of a group, padded to whole tiles of 16 bits."""
        return round_up(self.heads.ratio, 2 * TPU_SUBLANES)

    @property
    def dtype(self) -> Any:
        """Of the products' operands."""
        return jnp.float32 if jnp.dtype(jnp.float32) in self.heads[:3] else jnp.bfloat16

    def by_group(self, x: Array, lanes: int) -> Array:
        """`[b, t, H, channels]` as `[b * t, G, rows, lanes]`."""
        return pad_to(
            x.reshape(-1, self.heads.groups, self.heads.ratio, x.shape[3]), {2: self.rows, 3: lanes}
        )

    def by_head(self, x: Array, queries: tuple[int, ...], channels: int) -> Array:
        return x[:, :, : self.heads.ratio, :channels].reshape(*queries, -1, channels)

    def by_tile(self, x: Array, padding: float) -> Array:
        """`[b, t, K]` as `[b * t, tiles, tile]`."""
        return pad_to(x, {2: round_up(x.shape[2], self.tile)}, padding).reshape(
            x.shape[0] * x.shape[1], -1, self.tile
        )

    def multiply(self, equation: str, a: Array, b: Array) -> Array:
        precision = lax.Precision.DEFAULT if self.dtype == jnp.bfloat16 else None
        operands = a.astype(self.dtype), b.astype(self.dtype)
        return jnp.einsum(equation, *operands, precision=precision, preferred_element_type=jnp.float32)


def one_pool(problem: Sparse, value_dim: int, target: Target) -> tuple[Geometry, Array]:
    """Keys that are not paged as `[B, G, rows, lanes]`, with their values beside them, so one DMA takes both.

    They are float32, of which a row of words holds no more than is wanted. The last rows are a tile of zeros,
    one for each empty slot of a tile.
    """
    parts = [
        pad_to(x.astype(jnp.float32), {3: _lanes(x.shape[3])})
        for x in (problem.k, problem.v)
        if x is not None
    ]
    pool, first = jnp.concatenate(parts, 3).swapaxes(1, 2), parts[0].shape[3] * (len(parts) - 1)
    layout = PageLayout.plain(jnp.float32, *pool.shape[2:])
    geometry = Geometry.of(
        problem.heads(value_dim), [layout], slice(first, first + _lanes(value_dim)), target
    )
    return geometry, pad_to(pool, {2: round_up(pool.shape[2], TPU_SUBLANES) + geometry.tile})


class Lists(NamedTuple):
    """The slots of `n` queries."""

    tiles: Ref
    """`[n, 1, 1]`: how many reach the last filled slot."""
    pages: Ref
    """`[n, 1, slots]`, or `[n, 1, 1]` if a query's slots share theirs. An empty slot's is safe to read."""
    tokens: Ref
    """`[n, 1, slots]`: each slot's place in its page."""
    marks: Ref
    """`[n, tiles, tile]`: the same for the vector unit, and -1 in an empty slot."""

    @classmethod
    def of(
        cls, geometry: Geometry, pages: Array, tokens: Array, filled: Array, spare: int | None = None
    ) -> "Lists":
        """From `[b, t, K]` arrays. Empty slots read the tile of tokens from `spare` on, or else token 0."""
        marks = geometry.by_tile(jnp.where(filled, tokens, -1), -1)
        empty = 0 if spare is None else spare + lax.broadcasted_iota(jnp.int32, marks.shape, 2)
        tokens, pages = (
            jnp.where(marks >= 0, marks, empty),
            pages if pages.shape[2] == 1 else geometry.by_tile(pages, 0),
        )
        flat = [x.reshape(len(marks), 1, -1) for x in (pages, tokens, marks)]
        return cls(filled_tiles(flat[2] >= 0, geometry.tile)[..., None], flat[0], flat[1], marks)

    @classmethod
    def of_sequences(cls, geometry: Geometry, pool: Array, first: Array | int, indices: Array) -> "Lists":
        """For `one_pool`, from the sequence `first` on."""
        sequence = first + lax.broadcasted_iota(jnp.int32, (*indices.shape[:2], 1), 0)
        filled = (indices >= 0) & (indices < geometry.layouts[0].page_size)
        return cls.of(geometry, sequence, indices, filled, pool.shape[2] - geometry.tile)


@dataclasses.dataclass(frozen=True)
class Gather:
    """Inside a kernel: one query's slots."""

    geometry: Geometry
    lists: Lists
    pools: Sequence[Ref]
    """`[pages, G, rows, lanes]`, in words."""
    buffers: Sequence[Ref]
    """`[2, G, tile, lanes]`."""
    landed: Ref

    def for_slots(self, tile: Array | int, body: Callable[[Any, Array, Array], None]) -> None:
        """Calls `body(row of a buffer, page, token)`."""
        size = self.geometry.tile

        @pl.loop(0, size, unroll=1 if self.geometry.interpret else 16)
        def _(i: Array) -> None:
            slot = tile * size + i
            body(
                pl.ds(i, 1),
                self.lists.pages[0, slot if self.lists.pages.shape[1] > 1 else 0],
                self.lists.tokens[0, slot],
            )

    def fetch(self, tile: Array | int) -> None:
        def start(row: Any, page: Array, token: Array) -> None:
            for pool, buffer, layout in zip(self.pools, self.buffers, self.geometry.layouts, strict=True):
                words = pl.ds(div(token, layout.fold * 4 // layout.dtype.itemsize), 1)
                pltpu.async_copy(
                    pool.at[page, :, words], buffer.at[tile & 1, :, row], self.landed.at[tile & 1]
                )

        self.for_slots(tile, start)

    def fold(self, step: Callable[[Array, Array, list[Array], Any], Any], state: Any) -> Any:
        """Folds `step(tile, its marks, its rows of each pool, state)`, fetching the next tile meanwhile."""
        tiles = self.lists.tiles[0, 0]
        pl.when(tiles > 0)(lambda: self.fetch(0))

        def body(tile: Array, state: Any) -> Any:
            pl.when(tile + 1 < tiles)(lambda: self.fetch(tile + 1))
            for buffer in self.buffers:
                wait_for(buffer.at[tile & 1], self.landed.at[tile & 1])
            return step(tile, self.lists.marks[pl.ds(tile, 1)], [x[tile & 1] for x in self.buffers], state)

        return lax.fori_loop(jnp.int32(0), tiles, body, state)


def wait_for(buffer: Ref, semaphore: Ref) -> None:
    """Waits for all the rows of a buffer at once: a wait needs only the size of what it waits for."""
    pltpu.make_async_copy(buffer, buffer, semaphore).wait()


def unpack(words: Array, layout: PageLayout, marks: Array) -> Array:
    """float32 `[G, tile, lanes]`, zero in empty slots. A token of a folded row keeps its lanes."""
    token = jnp.broadcast_to(marks, (TPU_LANES, marks.shape[1])).T
    token = jnp.concatenate([token] * (layout.lanes // TPU_LANES), 1)
    wanted, size = token >= 0, layout.dtype.itemsize
    if layout.fold > 1:
        wanted &= div(lax.broadcasted_iota(jnp.int32, token.shape, 1), layout.head_dim) == token & (
            layout.fold - 1
        )
    if size < 4:
        shift = (div(token, layout.fold) & (4 // size - 1)) * (8 * size)
        bits = (words >> shift.astype(words.dtype)[None]).astype(f"uint{8 * size}")
        words = lax.bitcast_convert_type(bits, layout.dtype).astype(jnp.float32)
    return jnp.where(wanted[None], words, 0.0)


def _pack(pool: Array) -> Array:
    """What a ref's `bitcast` to words gives, which the interpreter lacks."""
    rows = pool.reshape(*pool.shape[:2], -1, 4 // pool.dtype.itemsize, pool.shape[3])
    return lax.bitcast_convert_type(rows.swapaxes(3, 4), jnp.uint32)


def for_each_query(
    kernel: Callable[..., None],
    name: str,
    geometry: Geometry,
    target: Target,
    lists: Lists,
    pools: Sequence[Array],
    *,
    per_query: Sequence[Array],
    shared: Sequence[Array] = (),
    results: Sequence[jax.ShapeDtypeStruct],
    updated: Array | None = None,
    scratch: Sequence[Any] = (),
) -> list[Array]:
    """Runs `kernel(gather, *per_query, *shared, *results, updated, *scratch)` on each query's blocks.

    `updated` stays in HBM and is changed in place, by one query after another.
    """
    pools = [_pack(x) if target.interpret and x.dtype.itemsize < 4 else x for x in pools]
    words = [x.dtype if x.dtype == jnp.float32 else jnp.uint32 for x in pools]
    in_place = [] if updated is None else [updated]

    def own(x: Any, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda query: (query, *[0] * (x.ndim - 1)), **options)

    def body(lists: Lists, pools: list[Ref], inputs: list[Ref], *refs: Ref) -> None:
        *rest, buffers, landed = refs[len(in_place) :]
        pools = [x if x.dtype.itemsize == 4 else x.bitcast(jnp.uint32) for x in pools]
        kernel(Gather(geometry, lists, pools, buffers, landed), *inputs, *rest)

    buffers = [
        pltpu.VMEM((2, x.shape[1], geometry.tile, x.shape[3]), dtype)
        for x, dtype in zip(pools, words, strict=True)
    ]
    inputs = (lists, list(pools), [*per_query, *shared], *in_place)
    return launch(
        body,
        name=name,
        target=target,
        out_shape=[*results, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in in_place)],
        num_scalar_prefetch=0,
        grid=(len(lists.tiles),),
        parallel_axes=int(updated is None),
        aliases={len(jax.tree.leaves(inputs)) - 1: len(results)} if in_place else None,
        in_specs=[
            Lists._make([*(own(x, memory_space=pltpu.SMEM) for x in lists[:3]), own(lists.marks)]),
            [HBM] * len(pools),
            [*map(own, per_query), *(pl.BlockSpec(x.shape, lambda _, x=x: (0,) * x.ndim) for x in shared)],
            *[HBM] * len(in_place),
        ],
        out_specs=[*map(own, results), *[HBM] * len(in_place)],
        scratch_shapes=[*scratch, buffers, pltpu.SemaphoreType.DMA((2,))],
    )(*inputs)
