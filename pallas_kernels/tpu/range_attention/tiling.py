"""What both passes of range attention share: their tiles, their operands' layouts, and the walk over keys.

The rows that share a key head lie together, in query order. Keys stay in HBM until a step fetches them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jaxops._core.args.attention import group_queries, ungroup_queries
from jaxops._core.args.indexer import seen_keys, tile_range
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeSpec
from jaxops._core.chunks import Chunk, chunk_shape
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES
from jaxops._core.sizes import pad_to, round_up
from jaxops._core.soft_cap import scaled_logits
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.common.types import Shaped
from jaxops.pallas_kernels.tpu.lib.launch import Ref, laid_out_as_whole, refusal
from jaxops.pallas_kernels.tpu.lib.tiles import multiply

CopyScratch = tuple[list[Ref], Ref]
"""The double buffers and the semaphores that `Tiling.key_buffers` describes."""
_WIDEST = 1024
_WIDEST_IN_FULL_TILES = 640  # Past this, the backward pass's float32 tiles would not fit in vector memory.


@dataclasses.dataclass(frozen=True)
class Config:
    block_rows: int = 512
    block_kv: int = 512
    chunk_elements: int = 1 << 26
    """The elements of the queries that are rearranged at a time."""


def support(spec: RangeSpec, target: Target) -> Support:
    if (dim := max(spec.dim, spec.value_dim)) > _WIDEST:
        return Support(f"heads of size {dim} do not fit in vector memory; the limit is {_WIDEST}")
    return Support(refusal(target), "the kernel has not been through the TPU compiler; name it to run it")


@dataclasses.dataclass(frozen=True)
class Tiling:
    spec: RangeSpec
    target: Target
    chunk: tuple[int, int]
    """The sequences and the queries of one launch."""
    block_rows: int
    block_kv: int

    @classmethod
    def of(cls, args: RangeAttentionArgs, target: Target) -> Self:
        spec = args.spec
        config = config_for(Config, target)
        lanes = round_up(max(spec.dim, spec.value_dim), TPU_LANES)
        chunk = chunk_shape(args.q.shape, max(config.chunk_elements // (args.q.shape[2] * lanes), 1))

        def block(size: int, most: int) -> int:
            most = most if lanes <= _WIDEST_IN_FULL_TILES else most // 2
            return round_up(pl.cdiv(size, pl.cdiv(size, most)), min(most, TPU_LANES))

        block_rows = block(chunk[1] * spec.ratio, config.block_rows)
        return cls(spec, target, chunk, block_rows, block(spec.keys, config.block_kv))

    @property
    def dtype(self) -> DTypeLike:
        """What the products' operands are held in."""
        dtypes = (self.spec.q_dtype, self.spec.k_dtype, self.spec.v_dtype or self.spec.k_dtype)
        return jnp.bfloat16 if all(dtype == jnp.bfloat16 for dtype in dtypes) else jnp.float32

    @property
    def num_rows(self) -> int:
        return round_up(self.chunk[1] * self.spec.ratio, self.block_rows)

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.chunk[0], self.spec.groups, self.num_rows // self.block_rows

    def stored_keys(self, args: RangeAttentionArgs) -> list[Array]:
        """The keys, and then any values, as `[B, G, S, lanes]` in whole blocks.

        Those that no query sees become 0, since a weight of 0 would not remove a NaN from a product.
        """
        is_seen = seen_keys(args.start, args.end, self.spec.keys)[..., None, None]

        def store(x: Array) -> Array:
            sizes = {2: round_up(self.spec.keys, self.block_kv), 3: round_up(x.shape[3], TPU_LANES)}
            return pad_to(jnp.where(is_seen, x.astype(self.dtype), 0).swapaxes(1, 2), sizes)

        return [store(x) for x in (args.k, args.v) if x is not None]

    def key_buffers(self, stored: Sequence[Array]) -> tuple[list[pl.MemoryRef], pl.MemoryRef]:
        """Room for two blocks of each array, and a semaphore for each of the two slots."""
        buffers = [pltpu.VMEM((2, self.block_kv, x.shape[3]), x.dtype) for x in stored]
        return buffers, pltpu.SemaphoreType.DMA((2,))

    def as_rows(self, x: Array) -> Array:
        """A chunk's `[b, t, H, n]` as `[b, G, rows, n]`, in whole tiles."""
        return pad_to(group_queries(x, self.spec.groups), {2: self.num_rows})

    def as_operand(self, x: Array) -> Array:
        x = laid_out_as_whole(x.astype(self.dtype), self.target)
        return pad_to(self.as_rows(x), {3: round_up(x.shape[3], TPU_LANES)})

    def as_queries(self, x: Array, dim: int) -> Array:
        """Undoes `as_rows`, and keeps `dim` channels."""
        return ungroup_queries(x[..., :dim], self.chunk[1], self.spec.groups * self.spec.ratio)

    def masks(self, args: RangeAttentionArgs, chunk: Chunk) -> tuple[Array, Array]:
        """Each tile's first block and the one after its last, flattened; and `[b, 1, rows, 2]` of keys."""
        start, end = (
            pad_to(chunk.queries_of(x).repeat(self.spec.ratio, 1), {1: self.num_rows})
            for x in (args.start, args.end)
        )
        by_tile = (-1, self.block_rows)
        blocks = tile_range(start.reshape(by_tile), end.reshape(by_tile), self.block_kv)
        return jnp.stack(blocks, 1).ravel(), jnp.stack([start, end], 2)[:, None]

    def tile_of(self, x: Shaped) -> pl.BlockSpec:
        """A step's rows of `[b, G, rows, n]`. All key heads share an array that has only one."""
        has_heads = x.shape[1] > 1
        return pl.BlockSpec(
            (None, None, self.block_rows, x.shape[3]),
            lambda sequence, group, tile, *_: (sequence, group if has_heads else 0, tile, 0),
        )


@dataclasses.dataclass(frozen=True)
class BlockCopies:
    """Moves blocks between one key head's `[S, lanes]` arrays in HBM and their double buffers."""

    arrays: Sequence[Ref]
    buffers: Sequence[Ref]
    dma: Ref
    sequence: Array
    group: Array

    @classmethod
    def of(cls, arrays: Sequence[Ref], scratch: CopyScratch, first_sequence_ref: Ref) -> Self:
        buffers, dma = scratch
        return cls(arrays, buffers, dma, first_sequence_ref[0] + pl.program_id(0), pl.program_id(1))

    def _copies(self, block: Array, to_hbm: bool) -> list[Any]:
        size = self.buffers[0].shape[1]
        rows = pl.ds(pl.multiple_of(block * size, size), size)
        copies = []
        for array, buffer in zip(self.arrays, self.buffers, strict=True):
            in_hbm, in_buffer = array.at[self.sequence, self.group, rows], buffer.at[block & 1]
            source, destination = (in_buffer, in_hbm) if to_hbm else (in_hbm, in_buffer)
            copies.append(pltpu.make_async_copy(source, destination, self.dma.at[block & 1]))
        return copies

    def start(self, block: Array, to_hbm: bool = False) -> None:
        for copy in self._copies(block, to_hbm):
            copy.start()

    def wait(self, block: Array, to_hbm: bool = False) -> None:
        for copy in self._copies(block, to_hbm):
            copy.wait()


def seen_blocks(blocks_ref: Ref) -> tuple[Array, Array]:
    """This step's first block, and the one after its last."""
    index = 2 * (pl.program_id(0) * pl.num_programs(2) + pl.program_id(2))
    return blocks_ref[index], blocks_ref[index + 1]


def for_each_block(
    step: Callable[[Array, Array, Array], None],
    first: Array,
    stop: Array,
    keys: BlockCopies,
    value_lanes: int,
) -> None:
    """Calls `step(block, k, v)`. While one block is multiplied, the next is fetched."""
    pl.when(first < stop)(lambda: keys.start(first))

    @pl.loop(first, stop)
    def _(block: Array) -> None:
        pl.when(block + 1 < stop)(lambda: keys.start(block + 1))
        keys.wait(block)
        k, *v = (buffer[block & 1] for buffer in keys.buffers)
        step(block, k, v[0] if v else k[:, :value_lanes])


def masked_logits(
    q: Array, k: Array, block: Array, ranges_ref: Ref, scale: Array, soft_cap: float | None
) -> Array:
    """`[rows, keys]`, with -inf outside each row's range."""
    products = multiply(q, k, (1, 1))
    key = block * len(k) + lax.broadcasted_iota(jnp.int32, products.shape, 1)
    in_range = (key >= ranges_ref[:, :1]) & (key < ranges_ref[:, 1:])
    return jnp.where(in_range, scaled_logits(products, scale, soft_cap), -jnp.inf)
