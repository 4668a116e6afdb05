"""How `range_attention`'s scratch grows with the devices, if each keeps its tokens. Nothing is run."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import jax

import jaxops
from jaxops._cli import described_gpus
from jaxops._cli.bench import layer_memory
from jaxops._cli.bench.case import Case, Contender, scratch_of
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import BF16, MIB, K, normal
from jaxops._cli.workers import Report, Worker, serve

FORMS: dict[str, dict[str, object]] = {
    "ring": dict(exchange="ring"),
    "window": dict(window=128),
    "gather": dict(exchange="gather"),
}
_DEVICES = (4, 8)
_TIMEOUT_SECONDS = 250


def attention(form: str, devices: int) -> Call:
    q, k = (normal(BF16, 1, 16 * K * devices, heads, 128) for heads in (32, 8))
    return Call(jaxops.range_attention, dict(q=q, k=k, v=k, **FORMS[form]), differentiated=3)


def on_cpus() -> Case:
    def build(form: str) -> Contender:
        # The number of CPU devices is fixed when a process first uses jax.
        with contextlib.closing(Worker.of_module(__name__)) as worker:
            outcome = worker.run([form], _TIMEOUT_SECONDS)
        if outcome.failure:
            raise RuntimeError(outcome.last_words)
        return _contender(*outcome.reports[0]["scratch"])

    return Case(_sizes("CPUs"), {f"jaxops, {form}": functools.partial(build, form) for form in FORMS})


def on_h100s() -> Case:
    def build(form: str) -> Contender:
        return _contender(*(_scratch(form, described_gpus.devices("h100", n)) for n in _DEVICES))

    return Case(_sizes("H100s"), {f"jaxops, {form}": functools.partial(build, form) for form in FORMS})


def _sizes(devices: str) -> str:
    return f"forward and backward, 32/8 heads, D 128, bfloat16, 16K tokens on each of 4 or 8 {devices}"


def _contender(on_four: int, on_eight: int) -> Contender:
    note = f"{on_four / MIB:.0f} MiB a device on 4, {on_eight / MIB:.0f} on 8: {on_eight / on_four:.2f} times"
    return Contender(None, scratch=on_eight, note=note)


def _scratch(form: str, devices: Sequence[jax.Device]) -> int:
    mesh = layer_memory.mesh_of(devices, head_shards=1)
    return scratch_of(layer_memory.both_passes(attention(form, len(devices)), mesh)[0])


def _scratch_on_cpus(form: str) -> Iterator[Report]:
    yield {"scratch": [_scratch(form, jax.devices()[:n]) for n in _DEVICES]}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(_DEVICES))
    serve(_scratch_on_cpus)
