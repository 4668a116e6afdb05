"""A layer's operators at a million tokens, by position over eight H100s, through the real compiler."""

import pytest
from jax.sharding import AxisType

from jaxops._cli.bench import layer_memory
from tests.compile.gpu_compiler import compiling_for, devices
from tests.support.marks import in_the_rest
from tests.support.meshes import sent

LAYERS = {
    "V3.2": layer_memory.deepseek_v32,
    "V4": layer_memory.deepseek_v4,
    "MiniMax-M3": layer_memory.minimax_m3,
    "Qwen4": layer_memory.qwen4,
}
CALLS = {f"{model}/{name}": call for model, layer in LAYERS.items() for name, call in layer(1 << 20).items()}
USUAL = ("V3.2/sparse_attention", AxisType.Explicit)  # It is near the bound.


def case(name, kind):
    marks = [] if (name, kind) == USUAL else [in_the_rest]
    return pytest.param(name, kind, marks=marks, id=f"{name}-{kind.name}")


@pytest.mark.parametrize(
    ("name", "kind"), [case(x, kind) for x in CALLS for kind in (AxisType.Explicit, AxisType.Auto)]
)
def test_kernels_run_within_4_gib_and_gather_each_array_of_keys_once(name, kind):
    call, mesh = CALLS[name], layer_memory.mesh_of(devices("h100", 8), 1, kind)
    with compiling_for("h100") as (options, _):
        compiled, implementations = layer_memory.both_passes(call, mesh, options)
    assert implementations == (set() if name.endswith("merge_attention") else {"gpu"})
    assert compiled.memory_analysis().temp_size_in_bytes <= (4 << 30) + layer_memory.gathered_bytes(call)

    keys = {x: call.arguments[x].size for x in ("index_k", "k", "v") if x in call.inputs}
    trained = [size // 8 for x, size in keys.items() if x in list(call.inputs)[: call.differentiated]]
    wanted = [("all-gather", size) for size in keys.values()] + [("reduce-scatter", size) for size in trained]
    if name == "MiniMax-M3/indexer_warmup_loss":  # Each of its 4 calls has one key head, of `index_k`'s size.
        wanted = [("all-gather", keys["index_k"])] * 5 + [("reduce-scatter", trained[0])] * 4
    of_sinks = [("all-reduce", 128), ("all-reduce", 256)] if "sinks" in call.inputs else []
    assert sorted(x for x in sent(compiled) if x not in of_sinks) == sorted(wanted)
