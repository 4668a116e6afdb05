"""Pages that are sharded by position: each device holds some consecutive slots of every page, its *share*.

    positions    0  1  2  3 | 4  5  6  7 | 8 ...     pages of 4 slots, on two devices
    device 0     0  1       | 2  3       | 4
    device 1           0  1 |       2  3 |

A device's shares are a pool of smaller pages, which the same page table describes. So the allocator and the
kernels know nothing of the division, and every sequence is spread evenly. A device numbers its *own* tokens
in the order of their positions, so a range of positions is a range of its own tokens too.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.args.record import POSITIONS
from jaxops._core.pool import PageLayout, Pool, is_pool
from jaxops._core.sizes import pad_to, round_up
from jaxops._parallel.axes import has_slots
from jaxops._parallel.joint import joint_axes
from jaxops._parallel.sharding import shard_of


class PageShare(NamedTuple):
    """The share of the device for which a call is being traced."""

    axes: tuple[Hashable, ...]
    """The mesh axes that divide the slots, outermost first."""
    page_size: int
    """That of a whole page."""

    @classmethod
    def of(cls, operands: object) -> Self | None:
        """None if the first pool among the `operands` has whole pages, or if there is none."""
        pool = _first_pool(operands)
        if pool is None or pool.data.shape[3] == pool.layout.rows:
            return None
        share = cls(joint_axes()[POSITIONS], pool.layout.page_size)
        if pool.data.shape[3] * share.devices != pool.layout.rows:
            raise ValueError(
                "the cache's positions are divided by a jax.shard_map, inside which a call cannot tell which "
                "devices hold the other tokens; call it under jax.jit, or leave that axis out of axis_names"
            )
        return share

    @property
    def devices(self) -> int:
        return math.prod(map(lax.axis_size, self.axes))

    @property
    def size(self) -> int:
        """The slots of a share."""
        return self.page_size // self.devices

    @property
    def first_slot(self) -> Array:
        return lax.axis_index(self.axes) * self.size

    def in_units(self, unit: int) -> Self:
        """The same share, counted in runs of `unit` tokens. That must divide its `size`."""
        return self._replace(page_size=self.page_size // unit)

    def own_pool(self, pool: Pool) -> Pool:
        """This device's shard, as a pool of smaller pages."""
        return dataclasses.replace(pool, layout=layout_of_share(pool.layout, self.devices))

    def count_before(self, positions: Array) -> Array:
        """How many of the tokens before each position are this device's."""
        page, slot = jnp.divmod(positions, self.page_size)
        return page * self.size + jnp.clip(slot - self.first_slot, 0, self.size)

    def own_range(self, start: Array, end: Array) -> tuple[Array, Array]:
        """The own tokens among the positions `[start, end)`, or `[0, 0)` if there is none."""
        start, end = self.count_before(start), self.count_before(end)
        return jnp.where(start < end, start, 0), jnp.where(start < end, end, 0)

    def to_own(self, positions: Array) -> Array:
        """The own token at each position, or -1 if that is another device's or is negative."""
        slot = positions % self.page_size - self.first_slot
        is_own = (positions >= 0) & (slot >= 0) & (slot < self.size)
        return jnp.where(is_own, self.count_before(positions), -1)

    def to_positions(self, own: Array) -> Array:
        """The position of each own token, or -1 for a negative one."""
        page, slot = jnp.divmod(own, self.size)
        return jnp.where(own >= 0, page * self.page_size + self.first_slot + slot, -1)

    def gather(self, x: Array, axis: int) -> Array:
        """Every device's `x`, end to end along `axis`."""
        if not x.size:  # XLA has no collective for an empty array.
            return jnp.zeros((*x.shape[:axis], x.shape[axis] * self.devices, *x.shape[axis + 1 :]), x.dtype)
        return lax.all_gather(x, self.axes, axis=axis, tiled=True, to="invarying")

    def combine(
        self, join: Callable[..., Sequence[Array]], parts: Sequence[Array], shape: tuple[int, ...]
    ) -> list[Array]:
        """Joins the devices' `parts`, whose leading axes are rows of this `shape`. All get the results.

        `join` maps `[devices, rows, ...]` arrays to `[rows, ...]` ones. Each device joins only some of the
        rows, so that its traffic and its memory do not grow with the number of devices.
        """
        rows = math.prod(shape)

        def from_all_devices(x: Array) -> Array:
            inner = x.shape[len(shape) :]
            padded = pad_to(x.reshape(rows, *inner), {0: round_up(rows, self.devices)})
            by_device = padded.reshape(self.devices, len(padded) // self.devices, *inner)
            return lax.all_to_all(by_device, self.axes, split_axis=0, concat_axis=0) if x.size else by_device

        joined = join(*map(from_all_devices, parts))
        return [self.gather(x, 0)[:rows].reshape(*shape, *x.shape[1:]) for x in joined]


def layout_of_share(layout: PageLayout, devices: int) -> PageLayout:
    """Raises unless equal parts of a page's stored rows are equal parts of its tokens."""
    has_spare_rows = layout.rows * layout.fold > layout.page_size
    if devices > 1 and (layout.rows % devices or has_spare_rows):
        raise ValueError(
            f"the pages are sharded by position over {devices} devices, which cannot each hold an equal "
            f"part of their {layout.page_size} tokens; use a page_size such as {64 * devices}"
        )
    return dataclasses.replace(layout, page_size=layout.page_size // devices, rows=layout.rows // devices)


def count_shares(operands: object) -> int:
    """How many devices share the pages of the first pool among the `operands`, as far as its type tells."""
    pool = _first_pool(operands)
    return 1 if pool is None else pool.data.shape[3] // shard_of(pool.data).shape[3]


def _first_pool(operands: object) -> Pool | None:
    return next((x for x in jax.tree.leaves(operands, is_pool) if is_pool(x) and has_slots(x.labels)), None)
