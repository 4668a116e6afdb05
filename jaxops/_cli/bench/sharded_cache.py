"""The memory and the traffic of a step through a cache that is sharded by position. Nothing is run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.stages import Compiled, CompilerOptions

from jaxops import PagedKVCache
from jaxops._cli import described_gpus
from jaxops._cli.bench import layer_memory
from jaxops._cli.bench.case import Case, Contender
from jaxops._cli.bench.collectives import collectives_of
from jaxops._cli.cases.inputs import BF16, F32, MIB, K
from jaxops._cli.workers import Report, Worker, serve

DEVICES = 8
LENGTHS = (128 * K, K * K)
_SEQUENCES = 4
_PAGE_SIZE = 512
_TIMEOUT_SECONDS = 250


class Step(NamedTuple):
    is_latent: bool
    """DeepSeek-V3.2's layers, which select 2048 tokens of 656 bytes; or else dense ones, 32 heads over 8."""
    rows: tuple[int, ...]
    """`(B, T)`, or `(tokens,)` if they are packed."""
    head_shards: int = 1

    def create(self, max_len: int) -> PagedKVCache:
        pages = _SEQUENCES * max_len // _PAGE_SIZE
        create = functools.partial(
            PagedKVCache.create, pages=pages, page_size=_PAGE_SIZE, sequences=_SEQUENCES, max_len=max_len
        )
        if not self.is_latent:
            return create(layers=16, kv_heads=8, head_dim=128)
        cache = create(
            layers=61,
            kv_heads=1,
            head_dim=576,
            v_head_dim=512,
            latent=True,
            dtype=jnp.float8_e4m3fn,
            scale_block=128,
            wide_channels=64,
        )
        return cache.with_pool("index", heads=1, head_dim=128, scaled=True)

    def run(self, cache: PagedKVCache, counts: Array, q: Array) -> tuple[PagedKVCache, Array]:
        """Each layer's rows are cut from its queries, and its output stands for the next one's."""

        def layer(number: Array, carry: tuple[PagedKVCache, Array]) -> tuple[PagedKVCache, Array]:
            cache, q = carry
            if not self.is_latent:
                kv = q.reshape(*self.rows, 8, 4, 128)[..., 0, :]
                cache = cache.write(number, kv, kv)
                return cache, cache.attend(number, q)
            cache = cache.write(number, q[..., :1, :]).write_pool("index", number, q[..., :1, :128])
            weights = q[..., :64, 0].astype(F32)
            _, indices = cache.select("index", number, q[..., :64, :128], weights, sorted=False)
            return cache, jnp.concatenate([cache.attend(number, q, indices=indices), q[..., 512:]], -1)

        return lax.fori_loop(0, cache.layers, layer, (cache.extend(counts)[0], q))


STEPS = {
    "sparse decode": Step(is_latent=True, rows=(_SEQUENCES, 1)),
    "sparse chunk of 256": Step(is_latent=True, rows=(256,)),
    "dense decode, heads over 2": Step(is_latent=False, rows=(_SEQUENCES, 1), head_shards=2),
}


class Figures(NamedTuple):
    """Bytes."""

    cache: int
    held: int
    """By one device: the arguments, the results that are not written in place, and the scratch."""
    scratch: int
    received: int
    """By one device, in one layer."""

    @property
    def over_its_part(self) -> float:
        return self.held / (self.cache / DEVICES)


def measure(
    step: Step, max_len: int, devices: Sequence[jax.Device], options: CompilerOptions | None = None
) -> Figures:
    with jax.set_mesh(mesh := layer_memory.mesh_of(devices, step.head_shards)):

        def placed(x: jax.ShapeDtypeStruct, spec: jax.P) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

        cache = jax.eval_shape(lambda: step.create(max_len))
        specs = cache.partition_specs(positions="context", heads="heads")
        counts = placed(jax.ShapeDtypeStruct((_SEQUENCES,), jnp.int32), jax.P())
        q = jax.ShapeDtypeStruct((*step.rows, *((128, 576) if step.is_latent else (32, 128))), BF16)
        q = placed(q, jax.P() if step.is_latent else jax.P(None, None, "heads"))
        lowered = jax.jit(step.run, donate_argnums=0).lower(jax.tree.map(placed, cache, specs), counts, q)
        return _figures(lowered.compile(options), cache.nbytes)


def _figures(compiled: Compiled, cache_bytes: int) -> Figures:
    memory = compiled.memory_analysis()
    assert memory is not None
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + fresh + memory.temp_size_in_bytes
    received = sum(x.bytes for x in collectives_of(compiled))
    return Figures(cache_bytes, held, memory.temp_size_in_bytes, received)


def measure_on_cpus(name: str) -> list[Figures]:
    """At each of `LENGTHS`. The number of CPU devices is fixed when a process first uses jax."""
    with contextlib.closing(Worker.of_module(__name__)) as worker:
        outcome = worker.run([name], _TIMEOUT_SECONDS)
    if outcome.failure:
        raise RuntimeError(outcome.last_words)
    return [Figures(**report) for report in outcome.reports]


def on_cpus() -> Case:
    return _case("CPUs", measure_on_cpus)


def on_h100s() -> Case:
    return _case(
        "H100s",
        lambda name: [measure(STEPS[name], n, described_gpus.devices("h100", DEVICES)) for n in LENGTHS],
    )


def _case(devices: str, figures_of: Callable[[str], list[Figures]]) -> Case:
    def build(name: str) -> Contender:
        short, long = figures_of(name)
        note = (
            f"a device holds {short.over_its_part:.3f} and {long.over_its_part:.3f} times its part, with "
            f"{short.scratch / MIB:.0f} and {long.scratch / MIB:.0f} MiB of scratch, and "
            f"receives {short.received / K:.0f} and {long.received / K:.0f} KiB a layer"
        )
        return Contender(None, scratch=long.scratch, note=note)

    sizes = f"a donated step, {_SEQUENCES} x 128K and x 1M tokens, by position over {DEVICES} {devices}"
    return Case(sizes, {f"jaxops, {name}": functools.partial(build, name) for name in STEPS})


def _reports(name: str) -> Iterator[Report]:
    for max_len in LENGTHS:
        yield measure(STEPS[name], max_len, jax.devices())._asdict()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    serve(_reports)
