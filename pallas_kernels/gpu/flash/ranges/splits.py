"""Gives every multiprocessor the same number of tiles, after Stream-K (arXiv:2301.03598).

The jobs' tiles are laid end to end, and that line is cut into one share for each block that the GPU holds:

    jobs      |   0   |   1   |           2           | 3 |
    shares    |     0     |     1     |     2     |   3   |

So all blocks run in one wave and end together, whatever the lengths. The cut follows the keys that are seen,
and each block works it out for itself, since XLA would take ten launches for it. A job with no keys counts as
one tile, since its results must still be written.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.config import config_for
from jaxops._core.target import Target
from jaxops.pallas_kernels.gpu.flash.geometry import TILE
from jaxops.pallas_kernels.gpu.flash.ranges.grid import Config, Grid, Split
from jaxops.pallas_kernels.gpu.lib.card import card_for
from jaxops.pallas_kernels.gpu.lib.small_arrays import SmallArrays
from jaxops.pallas_kernels.gpu.lib.tiles import BLOCKED, Ref, div, rem

_SHORTEST = 3  # Tiles. Shorter jobs end before their parts could be merged.
_MOST_UNITS = 2048  # A block holds every team's length in its registers.
_LARGEST_TEAM = 4  # Four units multiply for longer than their keys take to come from memory.
_SPAN = ("span_start", "span_end")


def split_keys(grid: Grid, resident_blocks: int, most_slots: int, target: Target) -> Grid:
    """Returns the grid with its keys split, if that pays. A page table has room for `most_slots`."""
    multiprocessors = card_for(target).multiprocessors
    # A prefill that leaves only a few SMs idle would lose more to its partial results.
    is_prefill = grid.queries > 1 and grid.queries * grid.ratio > TILE
    if is_prefill and 8 * grid.blocks >= 7 * multiprocessors * resident_blocks:
        return grid
    most_tiles = pl.cdiv(most_slots, grid.paging.block_kv)
    if most_tiles < _SHORTEST or grid.units > _MOST_UNITS or grid.blocks * most_tiles >= 1 << 30:
        return grid
    sizes = range(grid.cluster, min(_LARGEST_TEAM, multiprocessors) + 1, grid.cluster)
    team = max((n for n in sizes if grid.row_tiles % n == 0), default=grid.cluster)
    across, deep = multiprocessors // team, resident_blocks * (config_for(Config, target).waves or 1)
    shares = min(across * deep, grid.blocks // team * most_tiles)
    return dataclasses.replace(grid, team=team, split=Split(across, deep, shares)) if shares > 1 else grid


class Cut(NamedTuple):
    """Where the line of tiles is cut. The first `longer` shares have one tile more than `each`."""

    total: Array
    each: Array
    longer: Array

    @classmethod
    def of(cls, split: Split, total: Array) -> "Cut":
        """A multiprocessor takes the fewest tiles that get all done. If so the last ones idle, and fewer jobs
        are cut. The GPU deals blocks to them in turn, so each gets as many of the longer shares."""
        per_multiprocessor = div(total + split.across - 1, split.across)
        each, spare = div(per_multiprocessor, split.deep), rem(per_multiprocessor, split.deep)
        return cls(total, each, spare * split.across)

    def start(self, share: Array) -> Array:
        return jnp.minimum(share * self.each + jnp.minimum(share, self.longer), self.total)

    def share_of(self, tile: Array) -> Array:
        is_in_longer = tile < self.longer * (self.each + 1)
        return lax.div(
            jnp.where(is_in_longer, tile, tile - self.longer), self.each + is_in_longer.astype(jnp.int32)
        )


class Part(NamedTuple):
    """What an item has of its job, if the keys are split."""

    tiles: tuple[Array, Array]
    """`[start, end)`, counted from the first that the team sees."""
    share: Array
    is_first: Array
    is_last: Array
    shares: tuple[Array, Array]
    """The first and the last that have any of the job. Only a block that merges has registers for these."""


class Item(NamedTuple):
    job: Array
    member: Array
    """This block's place in the team."""
    part: Part | None


def span_of(grid: Grid, small: SmallArrays, job: Array) -> tuple[Array, Array]:
    """Returns the first tile that any unit of a job's team sees, and how many there are to their last."""
    return grid.tiles_of(*(small.read(name, div(job, grid.heads)) for name in _SPAN))


def _length(grid: Grid, small: SmallArrays, job: Array) -> Array:
    return jnp.maximum(span_of(grid, small, job)[1], 1)


@dataclasses.dataclass(frozen=True)
class Share:
    """A block's view of its share."""

    grid: Grid
    small: SmallArrays
    number: Array
    member: Array
    cut: Cut | None
    first_job: tuple[Array, Array]
    """Its number, and where it starts on the line."""

    @classmethod
    def find(cls, grid: Grid, small: SmallArrays, block: Array, scratch: Ref) -> "Share":
        """Every thread of a warpgroup must call this. `scratch` is `prefix_sum`'s."""
        number, member = div(block, grid.team), rem(block, grid.team)
        if not grid.split:
            return cls(grid, small, number, member, None, (number, jnp.int32(0)))

        if grid.teams == 1:
            cut = Cut.of(grid.split, _length(grid, small, jnp.int32(0)) * grid.heads)
            team = team_start = jnp.int32(0)
        else:
            threads = grid.geometry.operands.threads
            lengths = _lengths_of_teams(grid, small)
            starts, total = threads.prefix_sum(lengths, scratch)
            cut = Cut.of(grid.split, total)
            is_earlier = (starts + lengths <= cut.start(number)) & (lengths > 0)
            _, team = threads.prefix_sum(is_earlier.astype(jnp.int32), scratch)
            _, team_start = threads.prefix_sum(jnp.where(is_earlier, lengths, 0), scratch)
        # A share that the cut does not need starts at the line's end, where there is no team.
        length = _length(grid, small, jnp.minimum(team, grid.teams - 1) * grid.heads)
        head = lax.div(cut.start(number) - team_start, length)
        return cls(grid, small, number, member, cut, (team * grid.heads + head, team_start + head * length))

    def for_items(self, work: Callable[[Item], None]) -> None:
        cut = self.cut
        if cut is None:
            work(Item(self.first_job[0], self.member, None))
            return

        start, end = cut.start(self.number), cut.start(self.number + 1)

        def take_job(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            job, skipped, left = state  # The job's tiles in earlier shares, and the tiles left in this one.
            length = _length(self.grid, self.small, job)
            job_start = end - left - skipped
            part = Part(
                tiles=(skipped, jnp.minimum(skipped + left, length)),
                share=self.number,
                is_first=skipped == 0,
                is_last=skipped + left >= length,
                shares=(cut.share_of(job_start), cut.share_of(job_start + length - 1)),
            )
            following = job + 1, jnp.int32(0), left - (length - skipped)
            work(Item(job, self.member, part))
            return following

        job, job_start = self.first_job
        lax.while_loop(lambda state: state[2] > 0, take_job, (job, start - job_start, end - start))


def _lengths_of_teams(grid: Grid, small: SmallArrays) -> Array:
    """Returns the tiles of each team's jobs, for `prefix_sum`. Past the last team there are zeros."""
    shape = (128, 4 * pl.cdiv(grid.teams, 512))
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=BLOCKED) for axis in range(2))
    teams = row * shape[1] + column
    threads = grid.geometry.operands.threads
    span = (small.gather(name, jnp.minimum(teams, grid.teams - 1), BLOCKED, threads) for name in _SPAN)
    return jnp.where(teams < grid.teams, jnp.maximum(grid.tiles_of(*span)[1], 1) * grid.heads, 0)
