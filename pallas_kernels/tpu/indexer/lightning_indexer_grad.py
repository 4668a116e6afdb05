"""The lightning indexer's gradient for TPU.

A window of one sequence's keys, and its part of `dk`, stay in vector memory while a chunk of queries goes by.
Each query's slots are sorted by key beforehand, so it visits only those in the window. For a tile of them it
copies the keys' rows together, multiplies three times (for `z`, for `u = Σ dy * (z > 0) * k`, and for the
rows of `dk`), and adds those rows in place. Then `dq = weights * u` and `dweights = q · u`. Everything runs
in a fixed order, so the result is always repeatable. The scalar unit, which addresses each row twice, bounds
it.

The indexer is that of DeepSeek-V3.2 (arXiv:2512.02556).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core import key_offsets
from jaxops._core.args.indexer import IndexerGradArgs, IndexerGradSpec, query_gradients
from jaxops._core.chunks import Chunk, chunk_shape, scan_chunks
from jaxops._core.config import config_for
from jaxops._core.pool import TPU_LANES, TPU_SUBLANES
from jaxops._core.sizes import floor_pow2, pad_to, round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.tpu.lib.launch import Ref, launch, refusal
from jaxops.pallas_kernels.tpu.lib.tiles import div, merge_repeats

_MOST_SLOTS = 1 << 16  # The slots of one grid step. Two copies of them are in scalar memory.


@dataclasses.dataclass(frozen=True)
class Config:
    window_elements: int = 1 << 21
    """The elements in a window. It takes 8 MiB in each of two copies of the keys and of `dk`."""
    chunk_elements: int = 1 << 26
    block_slots: int = 512
    rows_together: int = 16
    """One loop trip moves this many rows."""


def support(spec: IndexerGradSpec, target: Target) -> Support:
    if spec.slots > _MOST_SLOTS:
        return Support(f"{spec.slots} slots do not fit in scalar memory; the limit is {_MOST_SLOTS}")
    if spec.q.shape[3] > 1024 or spec.q.shape[2] * round_up(spec.q.shape[3], TPU_LANES) > 1 << 18:
        return Support(f"{spec.q.shape[2]} heads of size {spec.q.shape[3]} do not fit in vector memory")
    return Support(refusal(target, spec.q.dtype, spec.k.dtype))


def lightning_indexer_grad(args: IndexerGradArgs, target: Target) -> tuple[Array, Array, Array]:
    batch, num_keys, dim = args.k.shape
    num_heads, num_slots = args.q.shape[2], args.indices.shape[2]
    lanes = round_up(dim, TPU_LANES)
    limits = args.key_limits
    config = config_for(Config, target)
    window = min(round_up(num_keys, TPU_SUBLANES), config.window_elements // lanes)
    windows = pl.cdiv(num_keys, window)
    # Each window ends in rows of zeros, which stand for the slots that are not in it.
    k = pad_to(args.k.astype(jnp.float32), {1: windows * window, 2: lanes}).reshape(
        batch, windows, window, lanes
    )
    k = pad_to(k, {2: window + TPU_SUBLANES})
    narrow = args.q.dtype == args.k.dtype == jnp.bfloat16

    def step(dk: Array, chunk: Chunk) -> tuple[Array, tuple[Array, Array]]:
        q, weights, indices, dy, limit = map(
            chunk.queries_of, (args.q, args.weights, args.indices, args.dy, limits)
        )
        filled = (indices >= 0) & (indices < limit[..., None])
        typical = key_offsets.typical_of_slots(chunk.sequences_of(args.k), indices, filled)
        indices, dy = merge_repeats(jnp.where(filled, indices, windows * window), dy)
        weighted = weights.astype(jnp.float32)[..., None] * q.astype(jnp.float32)
        weighted = jnp.where(chunk.fresh[..., None, None], weighted, 0)
        u, part = _run(
            _terms(q.astype(jnp.float32), 1, narrow),
            _terms(weighted, 2, narrow),
            indices,
            dy,
            chunk.sequences_of(k),
            target,
        )
        if narrow:
            is_counted = (indices < num_keys) & (jnp.diff(indices, axis=2, prepend=jnp.int32(-1)) > 0)
            missed = jnp.where(is_counted, dy - key_offsets.rounded(dy), 0).sum(2)
            u = key_offsets.restore_in_scores(u, q, missed, typical)
        dk = lax.dynamic_update_slice_in_dim(dk, chunk.sequences_of(dk) + part, chunk.corner[0], 0)
        return dk, query_gradients(u, q, weights)

    per_query = (windows + 2) * (round_up(num_heads, TPU_SUBLANES) * lanes + 2 * num_slots)
    shape = chunk_shape(args.q.shape, config.chunk_elements // per_query, TPU_SUBLANES)
    dk, (dq, dweights) = scan_chunks(step, jnp.zeros_like(k), args.q.shape, shape)
    return dq, dk[:, :, :window].reshape(batch, -1, lanes)[:, :num_keys, :dim], dweights


def _terms(x: Array, count: int, narrow: bool) -> Array:
    """Returns `[B, T, terms, H, D]`: float32 `x` itself, or `count` bfloat16 terms whose sum it is."""
    if not narrow:
        return x[:, :, None]
    head = key_offsets.rounded(x)
    return jnp.stack([head, x - head][:count], 2).astype(jnp.bfloat16)


class _Refs(NamedTuple):
    ranges: Ref
    """Each query's first slot in this window and the one after its last, `[1, 2 * block_q]`."""
    rows: Ref
    """Each slot's row of the window, `[1, block_q * slots]`."""
    dy: Ref
    """The scores' cotangent, `[block_q, tiles, tile]`."""
    q: Ref
    weighted: Ref
    k: Ref
    u: Ref
    dk: Ref
    buffer: Ref


def _run(
    q: Array, weighted: Array, indices: Array, dy: Array, k: Array, target: Target
) -> tuple[Array, Array]:
    batch, num_queries, _, num_heads, dim = q.shape
    _, windows, stored, lanes = k.shape
    config = config_for(Config, target)
    window = stored - TPU_SUBLANES
    tile = min(round_up(indices.shape[2], TPU_LANES), config.block_slots)
    slots = round_up(indices.shape[2], tile)
    padded_heads = round_up(num_heads, 2 * TPU_SUBLANES)
    block_q = floor_pow2(min(_MOST_SLOTS // slots, (1 << 18) // (padded_heads * lanes), 8, num_queries))
    steps = pl.cdiv(num_queries, block_q)

    sizes = {1: steps * block_q, 2: slots}
    indices = pad_to(indices, sizes, windows * window)[:, None]
    dy = pad_to(dy, sizes)[:, None]
    row = indices - jnp.arange(windows, dtype=jnp.int32)[None, :, None, None] * window
    ranges = jnp.stack([(row < bound).sum(3, dtype=jnp.int32) for bound in (0, window)], 3)
    is_counted = (row >= 0) & (row < window) & (jnp.diff(indices, axis=3, prepend=jnp.int32(-1)) > 0)
    ranges, row = (
        x.reshape(batch, windows, steps, 1, -1) for x in (ranges, jnp.where(is_counted, row, window))
    )
    dy = jnp.where(is_counted, dy, 0).reshape(batch, windows, steps * block_q, -1, tile)
    q, weighted = (pad_to(x, {1: steps * block_q, 3: padded_heads, 4: lanes}) for x in (q, weighted))

    def scalars(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, None, *x.shape[3:]), lambda *at: (*at, 0, 0), memory_space=pltpu.SMEM
        )

    def per_window(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, block_q, *shape), lambda *at: (*at, 0, 0))

    def per_query(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, block_q, *x.shape[2:]), lambda sequence, _, step: (sequence, step, 0, 0, 0)
        )

    window_spec = pl.BlockSpec(
        (None, None, stored, lanes), lambda sequence, window, _: (sequence, window, 0, 0)
    )
    u, dk = launch(
        lambda *refs: _kernel(_Refs(*refs), group=config.rows_together),
        name="lightning_indexer_grad",
        target=target,
        out_shape=[
            jax.ShapeDtypeStruct(shape, jnp.float32)
            for shape in ((*dy.shape[:3], padded_heads, lanes), k.shape)
        ],
        num_scalar_prefetch=0,
        grid=(batch, windows, steps),
        parallel_axes=2,
        own_copies=False,
        in_specs=[
            scalars(ranges),
            scalars(row),
            per_window(*dy.shape[3:]),
            per_query(q),
            per_query(weighted),
            window_spec,
        ],
        out_specs=[per_window(padded_heads, lanes), window_spec],
        scratch_shapes=[pltpu.VMEM((tile, lanes), jnp.float32)],
    )(ranges, row, dy, q, weighted, k)
    return u.sum(1)[:, :num_queries, :num_heads, :dim], dk


def _kernel(refs: _Refs, group: int) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        refs.dk[...] = jnp.zeros_like(refs.dk)

    @pl.loop(0, len(refs.dy))
    def _(query: Array) -> None:
        first = refs.ranges[0, 2 * query]
        stop = refs.ranges[0, 2 * query + 1]
        tile = len(refs.buffer)
        tiles = div(first, tile), jnp.where(stop > first, div(stop + tile - 1, tile), 0)
        add = functools.partial(_add_tile, refs, group, query, first, stop)
        refs.u[query] = lax.fori_loop(*tiles, add, jnp.zeros(refs.u.shape[1:], jnp.float32))


def _add_tile(
    refs: _Refs, group: int, query: Array, first: Array, stop: Array, index: Array, u: Array
) -> Array:
    tiles, tile = refs.dy.shape[1:]
    dtype = refs.q.dtype
    groups = (
        div(jnp.maximum(first - index * tile, 0), group),
        div(jnp.minimum(stop - index * tile, tile) + group - 1, group),
    )

    def for_groups(body: Callable[[pl.Slice, list[pl.Slice]], None]) -> None:
        @pl.loop(*groups)
        def _(i: Array) -> None:
            start = (query * tiles + index) * tile + i * group
            rows = [pl.ds(refs.rows[0, start + j], 1) for j in range(group)]
            body(pl.ds(pl.multiple_of(i * group, group), group), rows)

    def gather(slots: pl.Slice, rows: list[pl.Slice]) -> None:
        refs.buffer[slots] = jnp.concatenate([refs.k[row] for row in rows])

    def scatter(slots: pl.Slice, rows: list[pl.Slice]) -> None:
        # No key comes twice, so all the rows can be loaded before any is stored.
        sums = [refs.dk[row] + refs.buffer[pl.ds(slots.start + j, 1)] for j, row in enumerate(rows)]
        for row, total in zip(rows, sums, strict=True):
            refs.dk[row] = total

    def multiply(a: Array, b: Array, axes: tuple[int, int]) -> Array:
        precision = lax.Precision.DEFAULT if dtype == jnp.bfloat16 else None
        return lax.dot_general(a, b, (((axes[0],), (axes[1],)), ((), ())), precision, jnp.float32)

    refs.buffer[...] = jnp.zeros_like(refs.buffer)
    for_groups(gather)
    k = refs.buffer[...].astype(dtype)
    weighted = refs.weighted[query]
    # A NaN counts as active, so that it shows.
    active = jnp.where(
        multiply(refs.q[query, 0], k, (1, 1)) <= 0, 0.0, refs.dy[query, pl.ds(index, 1)]
    ).astype(dtype)
    refs.buffer[...] = multiply(
        jnp.concatenate([active] * len(weighted)), weighted.reshape(-1, k.shape[1]), (0, 0)
    )
    for_groups(scatter)
    return u + multiply(active, k, (1, 0))
