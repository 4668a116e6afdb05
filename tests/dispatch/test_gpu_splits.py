"""The GPU's plan for decode gives every multiprocessor the same work. No kernel is built here."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from jaxops._cli.described_gpus import GPUS
from jaxops._core.target import Target
from jaxops._dispatch import choice
from tests.support.marks import in_ci, in_the_rest_but, needs_the_kernels
from tests.support.oracle import BF16

pytestmark = [in_ci, needs_the_kernels]
K = 1024
LENGTHS = [K, K + 1, 2 * K, 3000, 4 * K, 8 * K, 20_000, 32 * K, 128 * K]
# Query heads, key heads, the keys' size, and the values' if they are latent.
MODELS = {"grouped": (32, 8, 128, None), "one key head": (8, 1, 128, None), "latent": (128, 1, 576, 512)}


class PlannedError(Exception):
    """Ends a trace at the planner, with its arguments."""


def planner(card, heads, groups, dim, latent):
    """Returns what `paged_attention` would plan on a card, from the batch and the width of the page table."""
    from jaxops.pallas_kernels.gpu.flash.ranges import attend, splits

    def stop(*arguments):
        raise PlannedError(*arguments)

    def call(q, pages):
        table = np.zeros((1, 1), np.int32)
        return jaxops.paged_attention(q, pages, latent or pages, table, 1, implementation="gpu")

    target = Target("gpu", GPUS[card][0], cores=GPUS[card][2])
    shapes = (jax.ShapeDtypeStruct(x, BF16) for x in ((1, 1, heads, dim), (1, groups, 64, dim)))
    with (
        mock.patch.object(choice, "find_target", lambda _: target),
        mock.patch.object(attend, "split_keys", stop),
        pytest.raises(PlannedError) as stopped,
    ):
        jax.eval_shape(call, *shapes)
    grid, resident_blocks, _, target = stopped.value.args
    return lambda batch, slots: splits.split_keys(
        dataclasses.replace(grid, sequences=batch), resident_blocks, slots, target
    )


def batches():
    """Each size with equal lengths, with random ones, and with one long sequence among short ones."""
    rng = np.random.default_rng(0)
    for batch in range(1, 257):
        for longest in LENGTHS:
            yield np.full(batch, longest)
            yield rng.integers(K, longest + 1, batch)
            yield np.where(np.arange(batch) == batch // 2, longest, K)


@functools.partial(jax.jit, static_argnums=0)
def starts_of_shares(split, totals):
    from jaxops.pallas_kernels.gpu.flash.ranges.splits import Cut

    return jax.vmap(lambda total: Cut.of(split, total).start(np.arange(split.shares + 1)))(totals)


@pytest.mark.parametrize("model", in_the_rest_but(["grouped"], MODELS))
@pytest.mark.parametrize("card", GPUS)
def test_no_multiprocessor_has_a_tenth_or_a_tile_more_than_an_even_share(card, model):
    plan, multiprocessors = functools.cache(planner(card, *MODELS[model])), GPUS[card][2]
    grids, totals = [], []
    for lengths in batches():
        grids.append(grid := plan(len(lengths), int(lengths.max())))
        totals.append((-(-lengths // grid.paging.block_kv)).sum() * grid.jobs // len(lengths))
    ((team, across, deep),) = {(grid.team, *grid.split[:2]) for grid in grids}
    # The blocks are one wave, so the GPU deals them to its multiprocessors in turn.
    assert across * team <= multiprocessors and deep <= 2

    totals = np.int32(totals)
    starts = np.array(starts_of_shares(grid.split._replace(shares=across * deep), totals))
    launched = [grid.split.shares for grid in grids]
    assert not starts[:, 0].any() and (starts[np.arange(len(grids)), launched] == totals).all()
    longest = np.diff(starts).reshape(-1, deep, across).sum(1).max(1)
    even = totals * team / multiprocessors
    assert (longest <= np.maximum(1.1 * even, even + 1)).all()


@pytest.mark.parametrize("deep", [1, 2, 8])
def test_each_tile_is_found_in_the_share_that_holds_it(deep):
    from jaxops.pallas_kernels.gpu.flash.ranges.grid import Split
    from jaxops.pallas_kernels.gpu.flash.ranges.splits import Cut

    split, totals, tiles = Split(5, deep, 5 * deep), np.arange(1, 200, dtype=np.int32), np.arange(200)
    found = jax.jit(jax.vmap(lambda total: Cut.of(split, total).share_of(np.int32(tiles))))(totals)
    starts = np.array(starts_of_shares(split, totals))
    for total, shares, edges in zip(totals, np.array(found), starts, strict=True):
        assert shares[:total].tolist() == (np.searchsorted(edges, tiles[:total], "right") - 1).tolist()
