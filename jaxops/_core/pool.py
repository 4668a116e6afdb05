"""A stack of pages with the layout it is stored in. Every implementation reads pages through this."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.alignment import BUFFER_ALIGNMENT
from jaxops._core.jax_internals import CPU_UPDATES_BFLOAT16_IN_PLACE
from jaxops._core.scaling import is_fp8
from jaxops._core.sizes import pad_to, round_up

TPU_SUBLANES, TPU_LANES = 8, 128


@dataclasses.dataclass(frozen=True)
class PageLayout:
    """How one head of one page, `[page_size, head_dim]`, lies in a `[rows, lanes]` array.

    Each row holds `fold` consecutive tokens side by side. Spare rows and lanes are zero.
    """

    dtype: np.dtype[np.generic]
    page_size: int
    head_dim: int
    rows: int
    lanes: int
    fold: int = 1
    as_bits: bool = False
    """Stored as unsigned integers of the same width."""

    @classmethod
    def plain(cls, dtype: DTypeLike, page_size: int, head_dim: int) -> Self:
        return cls(jnp.dtype(dtype), page_size, head_dim, page_size, head_dim)

    @property
    def stored_dtype(self) -> np.dtype[np.generic]:
        return jnp.dtype(f"uint{8 * self.dtype.itemsize}") if self.as_bits else self.dtype

    @property
    def real_dtype(self) -> np.dtype[np.generic]:
        """That of the values which `encode` takes and `decode` gives."""
        return self.dtype

    @property
    def raw(self) -> "PageLayout":
        """The same rows, for what only moves them. `pack` turns tokens into them, and `unpack` back."""
        return self

    def pack(self, tokens: Array) -> Array:
        return tokens

    def unpack(self, rows: Array) -> Array:
        return rows

    @property
    def keeps_alignment(self) -> bool:
        """Whether every page of an aligned GPU buffer is aligned too."""
        return self.rows * self.lanes * self.dtype.itemsize % BUFFER_ALIGNMENT == 0

    def padded(self, rows: int, lanes: int) -> Self:
        """The layout of the same pages in `[rows, lanes]` arrays of their own type, not folded."""
        return dataclasses.replace(self, rows=rows, lanes=lanes, fold=1, as_bits=False)

    def for_tpu(self, may_fold: bool = True) -> Self:
        """XLA copies a whole buffer before a TPU kernel sees it, unless it is made of whole tiles."""
        fold = TPU_LANES // self.head_dim if may_fold and self.head_dim in (32, 64) else 1
        if fold > 1 and self.page_size % (fold * TPU_SUBLANES) == 0:
            return dataclasses.replace(self.padded(self.page_size // fold, TPU_LANES), fold=fold)
        rows = self.rows if self.fold == 1 else self.page_size
        return self.padded(round_up(rows, TPU_SUBLANES), round_up(self.head_dim, TPU_LANES))

    def tiled_for_tpu(self) -> Self:
        """This layout if a TPU kernel can read it, else `for_tpu`."""
        tiled = self.rows % TPU_SUBLANES == 0 and self.lanes % TPU_LANES == 0 and not self.as_bits
        return self if tiled else self.for_tpu()

    def for_platform(self, platform: str, may_fold: bool = True) -> Self:
        """The layout in which a device reads and writes pages without copying their pool."""
        if platform == "tpu":
            return self.for_tpu(may_fold)
        # XLA's CPU back end converts a whole buffer of some float types to touch one row of it.
        slow = is_fp8(self.dtype) or (self.dtype == jnp.bfloat16 and not CPU_UPDATES_BFLOAT16_IN_PLACE)
        return dataclasses.replace(self, as_bits=slow and platform == "cpu")

    def encode(self, tokens: Array) -> Array:
        """`[..., head_dim]` values as they are stored: `[..., lanes // fold]`."""
        bits = lax.bitcast_convert_type(tokens, self.stored_dtype) if self.as_bits else tokens
        return pad_to(bits, {-1: self.lanes // self.fold})

    def decode(self, block: Array) -> Array:
        """Stored `[..., n, lanes]` rows as `[..., n * fold, head_dim]` values."""
        bits = block.reshape(*block.shape[:-2], block.shape[-2] * self.fold, self.lanes // self.fold)
        bits = bits[..., : self.head_dim]
        return lax.bitcast_convert_type(bits, self.dtype) if self.as_bits else bits

    def encode_pages(self, pages: Array) -> Array:
        padded = pad_to(self.encode(pages), {-2: self.rows * self.fold})
        return padded.reshape(*pages.shape[:-2], self.rows, self.lanes)

    def decode_pages(self, data: Array) -> Array:
        return self.decode(data)[..., : self.page_size, :]


class Strides(NamedTuple):
    """Where a layer's first token starts, and how far on the next token, head or page is. Not in bytes."""

    first: int
    token: int
    head: int
    page: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """The storage of a cache pytree. Pass it to the operators, with `layer=`; its layout is private."""

    data: Array
    """`[layers, pages, heads, rows, lanes]`."""
    layout: PageLayout = dataclasses.field(metadata={"static": True})
    contiguous: bool = dataclasses.field(default=False, metadata={"static": True})
    """Each sequence has one page, and the pool stands for a `[layers, B, max_len, G, D]` array."""
    own_pages: bool = dataclasses.field(default=False, metadata={"static": True})
    """Sequence `b` has only page `b`, so the pages can be divided among devices as the sequences are."""

    @classmethod
    def zeros(cls, layers: int, pages: int, heads: int, layout: PageLayout, contiguous: bool = False) -> Self:
        shape = (layers, pages, heads, layout.rows, layout.lanes)
        return cls(jnp.zeros(shape, layout.stored_dtype), layout, contiguous)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        layers, pages, heads = self.data.shape[:3]
        middle = (self.layout.page_size, heads) if self.contiguous else (heads, self.layout.page_size)
        return (layers, pages, *middle, self.layout.head_dim)

    @property
    def ndim(self) -> int:
        return 5

    @property
    def nbytes(self) -> int:
        return self.data.size * self.dtype.itemsize

    @property
    def pages(self) -> int:
        return self.data.shape[1]

    @property
    def heads(self) -> int:
        return self.data.shape[2]

    @property
    def strides(self) -> Strides:
        head = self.layout.rows * self.layout.lanes
        return Strides(0, self.layout.lanes // self.layout.fold, head, self.heads * head)

    @property
    def labels(self) -> str:
        """What the axes of `data` mean, in the notation of the argument records."""
        return "lBHs" if self.own_pages else "lpHs"

    @property
    def raw(self) -> Self:
        """The same pool, for what moves tokens and must keep their bits."""
        return dataclasses.replace(self, layout=self.layout.raw)

    def local_table(self, page_table: Array) -> Array:
        """A shard of the table, with the ids that its pages have in this shard of the pool."""
        return jnp.arange(self.pages, dtype=jnp.int32)[:, None] if self.own_pages else page_table

    def with_data(self, data: Array) -> Self:
        return dataclasses.replace(self, data=data)

    def converted(self, layout: PageLayout) -> Self:
        """The same pages in another layout. This copies the pool, unless it has that layout already."""
        if layout == self.layout:
            return self
        data = layout.raw.encode_pages(self.layout.raw.decode_pages(self.data))
        return dataclasses.replace(self, data=data, layout=layout)

    def read_pieces(self, layer: Array, page: Array, slot: Array, piece: int) -> Array:
        """`[G, pieces * piece, D]`: `piece` tokens from each `slot` of each `page`."""
        layout = self.layout

        def take(page: Array, slot: Array) -> Array:
            corner = (layer, page, jnp.int32(0), slot // layout.fold, jnp.int32(0))
            sizes = (1, 1, self.heads, piece // layout.fold, layout.lanes)
            return lax.dynamic_slice(self.data, corner, sizes, allow_negative_indices=False)[0, 0]

        return lax.collapse(layout.decode(jax.vmap(take, out_axes=1)(page, slot)), 1, 3)

    def read_layer(self, layer: Array) -> Array:
        """A copy of one layer, as `[P, G, page_size, D]`."""
        return self.layout.decode_pages(self.data[layer])

    def write_layer(self, layer: Array, pages: Array) -> Self:
        return self.with_data(self.data.at[layer].set(self.layout.encode_pages(pages)))


Pages = Array | Pool
"""An array of pages, or the storage of a cache."""


def is_pool(x: object) -> bool:
    return isinstance(x, Pool)


def layout_of(pages: Pages) -> PageLayout:
    return pages.layout if isinstance(pages, Pool) else PageLayout.plain(pages.dtype, *pages.shape[-2:])


def as_pool(pages: Pages) -> Pool:
    """Views an array of pages, with or without a layer axis, as a pool."""
    if isinstance(pages, Pool):
        return pages
    return Pool(pages if pages.ndim == 5 else pages[None], layout_of(pages))


def copy_drawback(have: PageLayout, need: PageLayout) -> str | None:
    """Why a kernel that reads `need` should not be given pages stored as `have`, if so."""
    if have == need:
        return None
    return (
        f"the kernel would copy the cache, to store its [{have.page_size}, {have.head_dim}] pages "
        f"as [{need.rows}, {need.lanes}]"
    )
