"""The pool of vLLM's and SGLang's JAX back ends, as `paged_attention` and `paged_cache_store` take it.

It is token-major, and each head's key lies beside its value. So the keys and the values are two views of one
array. No page that a query sees may be missing from it, which spares a kernel a mask for each token.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.pool import PageLayout, Pool, Strides


@dataclasses.dataclass(frozen=True)
class FusedLayout(PageLayout):
    """A head has `lanes` numbers, its key's and then its value's. A view shows `head_dim` of them."""

    first_lane: int = 0
    spare_heads: int = 0
    """The heads of padding after the last one."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FusedPool(Pool):
    """One layer. `data` is the servers' array, `[pages, page_size, 2 * heads / n, n, lanes / 2]`.

    It keeps that shape, since XLA copies a reshaped pool on a TPU, and at many sizes on a CPU.
    """

    layout: FusedLayout = dataclasses.field(metadata={"static": True})

    @classmethod
    def whole(cls, data: Array) -> Self:
        """The view that is written: keys, values and padding."""
        page_size, lanes = data.shape[1], 2 * data.shape[4]
        return cls(data, FusedLayout(data.dtype, page_size, head_dim=lanes, rows=page_size, lanes=lanes))

    def halves(self, heads: int, head_dim: int) -> tuple[Self, Self]:
        """The views that are read: the keys and the values, without their padding."""
        keys = dataclasses.replace(self.layout, head_dim=head_dim, spare_heads=self.heads - heads)
        values = dataclasses.replace(keys, first_lane=keys.lanes // 2)
        return dataclasses.replace(self, layout=keys), dataclasses.replace(self, layout=values)

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, self.pages, self.heads, self.layout.page_size, self.layout.head_dim)

    @property
    def pages(self) -> int:
        return len(self.data)

    @property
    def heads(self) -> int:
        return self.data.shape[2] * self.data.shape[3] // 2 - self.layout.spare_heads

    @property
    def strides(self) -> Strides:
        token = (self.heads + self.layout.spare_heads) * self.layout.lanes
        return Strides(self.layout.first_lane, token, self.layout.lanes, self.layout.page_size * token)

    @property
    def labels(self) -> str:
        """All query heads share a single key head. Two of fp8 lie along the fourth axis."""
        return "pshh" if self.heads == 1 else "pshH" if self.data.shape[2] == 1 else "psHh"

    def shown(self, tokens: Array) -> Array:
        """What this view shows of stored tokens, as `[..., heads, head_dim]`."""
        by_head, first = tokens.reshape(*tokens.shape[:-3], -1, self.layout.lanes), self.layout.first_lane
        return by_head[..., : self.heads, first : first + self.layout.head_dim]

    def read_pieces(self, layer: Array, page: Array, slot: Array, piece: int) -> Array:
        def take(page: Array, slot: Array) -> Array:
            corner, sizes = (page, slot, *[jnp.int32(0)] * 3), (1, piece, *self.data.shape[2:])
            return lax.dynamic_slice(self.data, corner, sizes, allow_negative_indices=False)[0]

        return self.shown(lax.collapse(jax.vmap(take)(page, slot), 0, 2)).swapaxes(0, 1)

    def read_layer(self, layer: Array) -> Array:
        return self.shown(self.data).swapaxes(1, 2)

    def write_layer(self, layer: Array, pages: Array) -> Self:
        return self.with_data(pages.swapaxes(1, 2).reshape(self.data.shape))
