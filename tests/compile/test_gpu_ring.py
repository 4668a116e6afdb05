"""The ring and a window's halo on H100s, through the real compiler."""

import re

import pytest
from jax.sharding import AxisType

from jaxops._cli.bench import exchange_memory, layer_memory
from jaxops._cli.bench.case import scratch_of
from tests.compile.gpu_compiler import compiling_for, devices
from tests.support.marks import in_the_rest
from tests.support.meshes import sent

pytestmark = in_the_rest


def compiled_for(form, count, kind):
    mesh = layer_memory.mesh_of(devices("h100", count), 1, kind)
    with compiling_for("h100") as (options, _):
        compiled, implementations = layer_memory.both_passes(
            exchange_memory.attention(form, count), mesh, options
        )
    assert implementations == {"gpu"}
    assert {kind for kind, size in sent(compiled) if size > 2} == {"collective-permute"}  # Passes count hops.
    return compiled


def kernels_beside_each_transfer(compiled):
    """The program's text is its schedule. A transfer that does not overlap has no start and no end there."""
    text = compiled.as_text()
    assert " collective-permute(" not in text
    flights = re.findall(r" collective-permute-start\((.*?) collective-permute-done\(", text, re.S)
    return [flight.count('custom_call_target="mosaic_gpu') for flight in flights]


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("form", ["ring", "window"])
def test_twice_the_devices_and_tokens_take_at_most_a_quarter_more_memory(form, kind):
    on_four, on_eight = (compiled_for(form, count, kind) for count in (4, 8))
    assert 0 < scratch_of(on_eight) <= 1.25 * scratch_of(on_four)
    if form == "ring":
        # The forward pass, the trip out, and the first and the later steps back.
        assert [kernels > 0 for kernels in kernels_beside_each_transfer(on_eight)] == [True] * 4
