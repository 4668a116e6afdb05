"""Pages with a scale for each token, as a table from which the forward loops gather rows.

A tile is fetched as codes, and scaled in shared memory by the threads that fetched it: see `codes.py`. After
that it is a tile of bfloat16 terms like any other, so the products and the masks know nothing of scales.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax

from jaxops._core.pool import PageLayout, Pool
from jaxops._core.scaled_rows import GPU_COPY_BYTES, CodeLayout
from jaxops._core.sizes import round_up
from jaxops.pallas_kernels.gpu.lib.codes import OWNED, PIECE
from jaxops.pallas_kernels.gpu.lib.tiles import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledTable:
    """It has a row for each head of each token."""

    codes: Ref
    """`[rows, lanes]`."""
    scales: Ref | None
    """`[rows, blocks]`, or None if they lie in the rows of `codes`."""
    layout: CodeLayout = dataclasses.field(metadata={"static": True})


Table = Ref | ScaledTable
"""A plain one is `[terms, rows, lanes]`."""


def table_of(pool: Pool, scales: Pool | None) -> Ref:
    """Views a pool as a `Table`. It is typed as a plain one, since only the forward loops meet the other."""
    layout = pool.layout
    if not isinstance(layout, CodeLayout):
        return pool.data.reshape(1, -1, layout.lanes)
    codes = pool.data.reshape(-1, layout.lanes)
    apart = None
    if scales is not None:
        apart = scales.converted(scales.layout.padded(layout.rows, layout.blocks)).data.reshape(
            len(codes), -1
        )
    return cast(Ref, ScaledTable(codes, apart, layout))


def pools_among(tables: Sequence[Table]) -> list[Ref]:
    """Returns the arrays that `launch` takes as `pools`. Any others are copied only if they are slices."""
    return [
        x.codes if isinstance(x, ScaledTable) else x
        for x in tables
        if not isinstance(x, ScaledTable) or x.layout.keeps_alignment
    ]


def are_scaled(layouts: Sequence[PageLayout]) -> bool:
    return any(isinstance(x, CodeLayout) for x in layouts)


def gathered_lanes(layout: PageLayout, multiple: int) -> int:
    """Returns the width at which a kernel reads rows, if it takes plain ones in a `multiple` of channels."""
    if isinstance(layout, CodeLayout):
        return round_up(layout.lanes, GPU_COPY_BYTES)
    return round_up(layout.head_dim, multiple)


def scaling_refusal(layouts: Sequence[PageLayout]) -> str | None:
    """Says why the loops cannot apply the scales of these keys and values, if so."""
    for layout in layouts if are_scaled(layouts) else ():
        if not isinstance(layout, CodeLayout):
            return "only one of the keys and the values has a scale for each token"
        if layout.scale_block % OWNED:
            return f"{layout.scale_block} channels share a scale; the kernel takes a multiple of {OWNED}"
        wide = layout.wide_channels
        if wide and (layout.coded % PIECE or wide % OWNED):
            return (
                f"a row has {layout.coded} codes and {wide} wide channels; "
                f"the kernel takes multiples of {PIECE} and of {OWNED}"
            )
    return None
