"""Dense attention over latent pages, whose values are the keys' first channels (arXiv:2405.04434).

Its 512 channels of output take two warpgroups' registers, and a tile of keys serves as the values too. Sparse
attention's forward kernels are built for just that, so this runs them, on slots from the page table.
With 16 heads, reading the pages bounds decode. With 128, and in prefill, the tensor cores do.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.args.sparse import SparseSpec
from jaxops._core.pool import PageLayout
from jaxops._core.sizes import round_up
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.attention.block import BlockWork, Inputs, Results
from jaxops.pallas_kernels.gpu.attention.plan import ROWS, AttentionTiling, Grid, readable
from jaxops.pallas_kernels.gpu.attention.rows import QueryRows
from jaxops.pallas_kernels.gpu.attention.splits import find_share
from jaxops.pallas_kernels.gpu.lib.card import BUFFER_GRAIN
from jaxops.pallas_kernels.gpu.lib.launch import launch
from jaxops.pallas_kernels.gpu.lib.softmax import Softmax
from jaxops.pallas_kernels.gpu.lib.tiles import Index, Ref, block_index
from jaxops.pallas_kernels.gpu.sparse.forward import choose_kernel
from jaxops.pallas_kernels.gpu.sparse.geometry import TILE, SparseGeometry
from jaxops.pallas_kernels.gpu.sparse.hopper_forward import HopperForward
from jaxops.pallas_kernels.gpu.sparse.portable_forward import PortableForward
from jaxops.pallas_kernels.gpu.sparse.walk import Attender, Walk


@dataclasses.dataclass(frozen=True)
class LatentKernel:
    forward: HopperForward | PortableForward
    tiling: AttentionTiling

    @classmethod
    def choose(
        cls, q_dtype: np.dtype[Any], k: PageLayout, value_dim: int, num_rows: int, target: Target
    ) -> "LatentKernel | None":
        """Returns the card's kernel for `num_rows` per key head, or None if it does not fit."""
        k = readable(k)
        spec = SparseSpec(q_dtype, k.dtype, None, 1, ROWS, k.lanes, value_dim, slots=0, rows=0)
        # The other buffer is that of `find_share`'s sums.
        forward = choose_kernel(SparseGeometry.of(target, spec, k.rows), target, other_bytes=BUFFER_GRAIN)
        if forward is None:
            return None
        geometry = forward.geometry
        v = k.padded(k.rows, geometry.value_lanes)
        rows = min(round_up(num_rows, 8), ROWS)
        return cls(forward, AttentionTiling(geometry.operands, k, v, 1, forward.tile_slots, 1, rows))

    @property
    def resident_blocks(self) -> int:
        """On Hopper, the rows' masks take the registers that a second block would need."""
        return 1 if isinstance(self.forward, HopperForward) else self.forward.resident_blocks

    def run(self, grid: Grid, inputs: Inputs, **options: Any) -> Results:
        """`options` are `launch`'s."""
        num_pages = inputs.k.shape[1]

        def kernel(refs: Inputs, results: Results, scratch: Any, sums: Ref) -> None:
            own_sums = sums.at[lax.axis_index("warpgroup")]
            share = find_share(grid, refs.small, block_index(grid.heads)[0], own_sums)

            @pl.when(share.unit >= 0)
            def _() -> None:
                work = BlockWork.find(grid, refs, share, num_pages)
                pages = _Pages(self.forward.geometry, work)
                self.forward.run(_Rows(pages, QueryRows.of(work), results), scratch)

        k = inputs.k.reshape(1, -1, self.tiling.k.lanes)
        (results,) = launch(
            kernel,
            name="latent_attention",
            scratch_types=(self.forward.scratch(), plgpu.SMEM((self.forward.warpgroups, 4), jnp.int32)),
            pools=(k,),
            num_threads=self.forward.warpgroups,
            thread_name="warpgroup",
            auto_barriers=False,
            **options,
        )(inputs._replace(k=k))
        return results


@dataclasses.dataclass(frozen=True)
class _Pages(Walk):
    """`work` already counts tiles of the kernel's size."""

    work: BlockWork

    @property
    def stored(self) -> list[Ref]:
        return [self.work.refs.k]

    def tiles(self, size: int = TILE) -> Array:
        return self.work.num_tiles

    def load_slots(self, tile: Index, size: int = TILE) -> Array:
        return self.work.pool_rows(jnp.asarray(tile, jnp.int32))


@dataclasses.dataclass(frozen=True)
class _Rows(Attender):
    pages: _Pages
    rows: QueryRows
    results: Results

    @property
    def walk(self) -> Walk:
        return self.pages

    def fetch_queries(self, q: Ref) -> None:
        self.rows.fetch(q)

    def start(self) -> Softmax:
        return Softmax.start(self.rows.load_sinks())

    def look_up(self, tile: Array, size: int) -> Array:
        return self.rows.work.look_up(tile).present

    def add_products(
        self, softmax: Softmax, products: Array, tile: Array, found: Array, unit: Array | float
    ) -> tuple[Softmax, Array, Array]:
        return dataclasses.replace(self.rows, unit=unit).add(softmax, products, tile, found)

    def normalizer(self, softmax: Softmax) -> Array:
        return self.rows.normalizer(softmax)

    def write(self, out: Array, normalizer: Array, columns: slice) -> None:
        self.rows.write_out(out, normalizer, self.results.out.at[:, columns])

    def write_lse(self, softmax: Softmax) -> None:
        self.rows.write_lse(softmax, self.results)
