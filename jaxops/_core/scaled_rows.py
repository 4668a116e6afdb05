"""Pages of 8-bit *codes*, with a float32 scale for each block of each token's channels.

A real value is its code times its block's scale. A cache keeps a token's scales in the token's own row, so
whatever moves rows moves them too. A caller's plain pages have theirs in a second array.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.pool import PageLayout
from jaxops._core.rounding import round_to
from jaxops._core.scaling import cast, is_fp8
from jaxops._core.sizes import round_up

GPU_COPY_BYTES = 16
"""What one thread of a GPU copies at once. It must be aligned to as many."""


def is_code(dtype: DTypeLike) -> bool:
    return is_fp8(dtype) or jnp.dtype(dtype) == jnp.int8


def to_codes(x: Array, scale_block: int, dtype: DTypeLike) -> tuple[Array, Array]:
    """`[..., D]` codes, and the `[..., D // scale_block]` scales by which each block uses their whole range.

    The scale of a block that holds an infinity or a NaN is not finite, so all of that block reads as NaN.
    """
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // scale_block, scale_block)
    largest_code = float(jnp.finfo(dtype).max) if is_fp8(dtype) else 127.0
    scales = jnp.abs(blocks).max(-1, keepdims=True) / largest_code
    scales = jnp.maximum(scales, jnp.finfo(jnp.float32).tiny)
    codes = cast(blocks / scales, dtype) if is_fp8(dtype) else round_to(blocks / scales, dtype)
    return codes.reshape(x.shape), scales[..., 0]


def from_codes(codes: Array, scales: Array) -> Array:
    """The float32 values of `[..., D]` codes, whose blocks have the `[..., blocks]` scales."""
    blocks = codes.astype(jnp.float32).reshape(*scales.shape, codes.shape[-1] // scales.shape[-1])
    return (blocks * scales[..., None]).reshape(codes.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodeLayout(PageLayout):
    """Pages whose tokens have scales of their own. `dtype` is that of the codes, int8 or fp8.

    In this class a row is its codes alone. The scales are a float32 pool beside it, with the same pages and
    heads, and `coded // scale_block` lanes: the `k_scales` or the `v_scales` of an argument record.
    """

    scale_block: int
    """The channels that share a scale."""
    coded: int
    """How many channels are codes. A view of a row's first channels changes only `head_dim`."""
    wide_channels: int = 0
    """How many bfloat16 channels follow them. Only a cache's own rows have any."""

    @classmethod
    def beside(cls, codes: PageLayout, blocks: int) -> Self:
        """That of plain pages which come with so many scales for each token."""
        sizes = (codes.page_size, codes.head_dim, codes.rows, codes.lanes)
        return cls(codes.dtype, *sizes, scale_block=codes.head_dim // blocks, coded=codes.head_dim)

    @property
    def blocks(self) -> int:
        return self.coded // self.scale_block


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledLayout(CodeLayout):
    """A cache's rows, which hold their own scales. The pool is int8, and each of its lanes is a byte.

    One row is one head of one token. Its parts have no gaps between them, and numbers are little-endian:

        from byte          holds
        0                  the `coded` codes of the first channels
        `wide_offset`      the last `wide_channels` channels, in bfloat16
        `scales_offset`    `blocks` float32 scales. Channel `c` has scale `c // scale_block`
        `row_bytes`        zeros, up to `lanes`: none on a CPU, to a multiple of 16 on a GPU, of 128 on a TPU

    So DeepSeek's latent takes 512 + 128 + 16 = 656 bytes. A row of zero bytes is a token of zeros.
    """

    @classmethod
    def of(cls, dtype: DTypeLike, page_size: int, dim: int, scale_block: int, wide_channels: int) -> Self:
        row = {"scale_block": scale_block, "coded": dim - wide_channels, "wide_channels": wide_channels}
        layout = cls(jnp.dtype(dtype), page_size, dim, page_size, lanes=0, fold=1, as_bits=False, **row)
        return layout.padded(page_size, layout.row_bytes)

    @property
    def wide_offset(self) -> int:
        return self.coded

    @property
    def scales_offset(self) -> int:
        return self.wide_offset + 2 * self.wide_channels

    @property
    def row_bytes(self) -> int:
        return self.scales_offset + 4 * self.blocks

    @property
    def stored_dtype(self) -> np.dtype[np.generic]:
        return jnp.dtype(jnp.int8)

    @property
    def real_dtype(self) -> np.dtype[np.generic]:
        return jnp.dtype(jnp.float32)

    @property
    def raw(self) -> PageLayout:
        return PageLayout(self.stored_dtype, self.page_size, self.row_bytes, self.rows, self.lanes)

    def for_tpu(self, may_fold: bool = True) -> Self:
        tiled = self.raw.for_tpu(may_fold=False)
        return self.padded(tiled.rows, tiled.lanes)

    def for_platform(self, platform: str, may_fold: bool = True) -> Self:
        if platform == "tpu":
            return self.for_tpu()
        return self.padded(self.rows, round_up(self.row_bytes, GPU_COPY_BYTES if platform == "gpu" else 1))

    def pack(self, tokens: Array) -> Array:
        codes, scales = to_codes(tokens[..., : self.coded], self.scale_block, self.dtype)
        parts = (codes, tokens[..., self.coded :].astype(jnp.bfloat16), scales)
        return jnp.concatenate([_as_bytes(x) for x in parts if x.shape[-1]], -1)

    def unpack(self, rows: Array) -> Array:
        codes = _from_bytes(rows[..., : self.coded], self.dtype)
        tokens = from_codes(codes, _from_bytes(rows[..., self.scales_offset :], jnp.float32))
        if self.wide_channels:
            wide = _from_bytes(rows[..., self.wide_offset : self.scales_offset], jnp.bfloat16)
            tokens = jnp.concatenate([tokens, wide.astype(jnp.float32)], -1)
        return tokens[..., : self.head_dim]

    def encode(self, tokens: Array) -> Array:
        return self.raw.encode(self.pack(tokens))

    def decode(self, block: Array) -> Array:
        return self.unpack(self.raw.decode(block))


def _as_bytes(x: Array) -> Array:
    return lax.collapse(lax.bitcast_convert_type(x, jnp.int8), x.ndim - 1)


def _from_bytes(x: Array, dtype: DTypeLike) -> Array:
    size = jnp.dtype(dtype).itemsize
    return lax.bitcast_convert_type(
        x.reshape(*x.shape[:-1], x.shape[-1] // size, size) if size > 1 else x, dtype
    )
