"""What one warpgroup of the indexer's scoring does, apart from fetching and multiplying."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.ranks import HIDDEN, rank
from jaxops.pallas_kernels.gpu.indexer.score_tiling import BLOCK_KV, ScoreTiling
from jaxops.pallas_kernels.gpu.lib.launch import RegisterLayout, load, store
from jaxops.pallas_kernels.gpu.lib.pages import Paging, TilePages
from jaxops.pallas_kernels.gpu.lib.tiles import MATRIX, PER_COLUMN, PER_ROW, Ref, broadcast_along


class Inputs(NamedTuple):
    q: Ref
    """The queries, `[terms, B, T * heads, lanes]`."""
    weights: Ref | None
    k: Ref
    """The pool. The portable kernel gets it as a table of rows, `[1, rows, lanes]`."""
    k_scale: Ref | None
    page_table: Ref
    layer: Ref
    tile_ranges: Ref
    """The range of key tiles that each tile of queries sees, `[2, B, query tiles]`."""
    key_ranges: tuple[Ref, Ref] | None = None
    """For blocks: the keys that each query sees, `[2, B, T]`, and those that all of a tile's do."""


@dataclasses.dataclass(frozen=True)
class ScoreBlock:
    """A warpgroup's queries, and its block's tiles of keys. A step counts tiles from `first_tile`."""

    tiling: ScoreTiling
    heads: int
    paging: Paging
    refs: Inputs
    out: Ref
    """This sequence's."""
    sequence: Array
    query: Array
    first_tile: Array
    num_tiles: Array

    @property
    def columns(self) -> pl.Slice:
        """This warpgroup's (query, head) pairs."""
        return pl.ds(self.query * self.tiling.heads, self.tiling.columns)

    @property
    def queries(self) -> Ref:
        return self.refs.q.at[:, self.sequence, self.columns]

    def keys(self, step: Array) -> pl.Slice:
        return pl.ds((self.first_tile + step) * BLOCK_KV, BLOCK_KV)

    def load_weights(self) -> Array:
        assert self.refs.weights is not None
        return load(self.refs.weights.at[self.sequence, self.columns], PER_COLUMN)

    def load_scale(self, step: Array, layout: RegisterLayout = PER_ROW) -> Array | None:
        if self.refs.k_scale is None:
            return None
        return load(self.refs.k_scale.at[self.sequence, self.keys(step)], layout)

    def look_up(self, step: Array) -> TilePages:
        table = self.refs.page_table
        return self.paging.look_up(table.at[self.sequence], self.first_tile + step, table.shape[1] - 1)

    def pool_rows(self, step: Array) -> Array:
        first_page = self.refs.layer[0] * self.paging.num_pages
        return self.paging.rows(self.look_up(step), lambda page: first_page + page)

    def write(
        self, step: Array, products: Array, weights: Array, scale: Array | None, present: Array
    ) -> None:
        """Turns a tile's `[keys, columns]` products into ranks. `present` is that of its `TilePages`."""
        exists = self.paging.is_present(
            present, plgpu.broadcasted_iota(jnp.int32, (BLOCK_KV,), 0, layout=PER_ROW)
        )
        for query, scores in enumerate(sum_heads(weighted(products, weights), self.tiling.heads, self.heads)):
            ranks = rank(scores if scale is None else scores * scale)
            store(self.out.at[self.query + query, self.keys(step)], jnp.where(exists, ranks, HIDDEN))


def sum_heads(terms: Array, padded_heads: int, heads: int) -> list[Array]:
    """Returns each query's sum of `[keys, columns]` terms. Eight columns at a time, they need no shuffle."""
    sums = []
    for first in range(0, terms.shape[1], padded_heads):
        parts = [terms[:, first + head : first + head + 8] for head in range(0, padded_heads, 8)]
        if heads % 8:  # A head of padding gives NaN for an infinite key.
            head = plgpu.broadcasted_iota(jnp.int32, (BLOCK_KV, 8), 1, layout=MATRIX)
            parts[-1] = jnp.where(head < heads % 8, parts[-1], 0.0)
        sums.append(functools.reduce(jnp.add, parts).sum(axis=1))
    return sums


def weighted(products: Array, weights: Array) -> Array:
    """Returns the heads' terms. With their sum, that costs a maximum and an FMA each."""
    return jnp.maximum(products, 0.0) * broadcast_along(weights, products.shape, 1)
