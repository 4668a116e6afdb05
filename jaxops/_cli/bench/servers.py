"""The benchmark of the servers' call, beside the same step on pages in our own layout."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._cli import described_gpus
from jaxops._cli.bench.case import Case, Contender, scratch_of
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import MIB
from jaxops._core.pool import PageLayout, Pool


def step(call: Call) -> Case:
    """Each run stores the same rows again, into the pool that the run before returned, and attends."""
    pool, q, k, v, lengths, table, offsets, _ = args = call.on_device()
    (tokens, heads, dim), kv_heads, page_size = q.shape, k.shape[1], pool.shape[1]
    job = Job(lambda state, *others: call(state[0], *others), [(pool, q), *args[1:]], _output, donate=True)

    def native(state: tuple[list[Pool], Array], q: Array, k: Array, v: Array, *step: Array) -> object:
        lengths, table, offsets = step
        pools = [
            jaxops.paged_cache_store(x, table, rows, lengths - jnp.diff(offsets), q_offsets=offsets, layer=0)
            for x, rows in zip(state[0], (k, v), strict=True)
        ]
        return pools, jaxops.paged_attention(
            q, pools[0], pools[1], table, lengths, q_offsets=offsets, layer=0
        )

    def on_our_layout() -> Contender:
        layout = PageLayout.plain(pool.dtype, page_size, dim).for_platform(jax.default_backend())
        by_head = pool.reshape(1, len(pool), page_size, -1, pool.shape[-1]).swapaxes(2, 3)[..., :dim]
        pools = [Pool(layout.encode_pages(by_head[:, :, half : 2 * kv_heads : 2]), layout) for half in (0, 1)]
        return job.by(native, [(pools, q), q, k, v, lengths, table.reshape(len(lengths), -1), offsets])()

    is_decode = tokens == len(lengths)
    return Case(
        f"{tokens} rows of {len(lengths)} x {lengths[0]} tokens, {heads}/{kv_heads} heads, D {dim}, "
        f"{pool.dtype}, pages of {page_size}, a pool of {pool.nbytes >> 20} MiB",
        {"jaxops*": job, "jaxops xla": job.on("xla"), "jaxops, our own layout": on_our_layout},
        job.expected,
        tolerance=1e-2,
        bytes=2 * int(lengths.sum()) * kv_heads * dim * pool.dtype.itemsize if is_decode else 0,
        only_reads=True,
    )


def scratch(calls: Mapping[str, Call], gpu: str | None = None) -> Case:
    """What each call needs beside its donated pool, on this device or on a GPU that is only described."""

    def build(call: Call) -> Contender:
        devices = described_gpus.devices(gpu) if gpu else jax.devices()[:1]
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("device",)), jax.P())
        specs = [x.update(sharding=sharding) for x in call.specs(devices[0].platform)]
        found = scratch_of(jax.jit(call, donate_argnums=0).lower(*specs).compile())
        share = found / (specs[0].size * specs[0].dtype.itemsize)
        return Contender(
            None, scratch=found, note=f"{found / MIB:.1f} MiB of scratch, {share:.2%} of the pool"
        )

    rows = {f"jaxops {name}": functools.partial(build, call) for name, call in calls.items()}
    return Case("steps of 32 or 64 sequences, on pools of 2 GiB", rows)


def _output(state: tuple[object, Array]) -> Array:
    return state[1]
