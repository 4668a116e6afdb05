"""Every case, by name: the ceilings, the operators' timed rows and whole programs. It starts no back end."""

from collections.abc import Callable
from functools import partial

from jaxops._cli.bench import (
    ceilings,
    exchange_memory,
    families,
    generation,
    invariance,
    layer_memory,
    servers,
    sharded_cache,
    whole_command,
)
from jaxops._cli.bench.case import Case
from jaxops._cli.cases.inputs import BF16, F32, K
from jaxops._cli.cases.servers import LARGE
from jaxops._cli.cases.table import RECORDS

CEILINGS = ("ceiling/copy", "ceiling/read", "ceiling/matmul")
# These need the model or compile for minutes, so they run only when a filter asks for them.
ON_REQUEST: dict[str, Callable[[], Case]] = {
    "generate/1-prompt": partial(generation.generate, 1),
    "generate/4-prompts": partial(generation.generate, 4),
    "generate/command": partial(whole_command.command, sentences=1, rounds=3),
    "generate/decode": partial(whole_command.command, sentences=1, rounds=3, only_decode=True),
    "generate/command-after-4K": partial(whole_command.command, sentences=190, rounds=1),
    "generate/decode-after-4K": partial(whole_command.command, sentences=190, rounds=1, only_decode=True),
    "families/memory-1M": families.memory,
    "families/V4-decode-128K": families.v4_decode,
    "layer/memory-V3.2-1M": partial(layer_memory.on_eight_h100s, layer_memory.deepseek_v32),
    "layer/memory-V4-1M": partial(layer_memory.on_eight_h100s, layer_memory.deepseek_v4),
    "layer/memory-MiniMax-M3-1M": partial(layer_memory.on_eight_h100s, layer_memory.minimax_m3),
    "layer/memory-Qwen4-1M": partial(layer_memory.on_eight_h100s, layer_memory.qwen4),
    "layer/memory-block-indexer-128K": partial(layer_memory.block_indexer_with_its_loss, 128 * K),
    "layer/memory-warm-up-128K": layer_memory.warm_up_on_eight_cpus,
    "layer/memory-exchange-CPU": exchange_memory.on_cpus,
    "layer/memory-exchange-H100": exchange_memory.on_h100s,
    "sharded-cache/CPU": sharded_cache.on_cpus,
    "sharded-cache/H100": sharded_cache.on_h100s,
    "servers/scratch": partial(servers.scratch, LARGE),
    "servers/scratch-H100": partial(servers.scratch, LARGE, "h100"),
}


def cases(platform: str) -> dict[str, Callable[[], Case]]:
    on_cpu = platform == "cpu"
    found: dict[str, Callable[[], Case]] = {
        "ceiling/copy": partial(ceilings.copy, 256 if on_cpu else 1024),
        "ceiling/read": partial(ceilings.read, 256 if on_cpu else 1024),
        "ceiling/matmul": partial(ceilings.matmul, *((2 * K, F32) if on_cpu else (8 * K, BF16))),
    }
    for record in RECORDS:
        found |= {
            name: partial(benchmark, call) for name, (benchmark, call) in record.timed(platform).items()
        }
    found |= {name: partial(invariance.cost, call) for name, call in invariance.calls(platform).items()}
    return found | ON_REQUEST
