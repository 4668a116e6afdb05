"""The experts of DeepSeek and Qwen, whose checkpoints name them alike."""

import jax

from jaxops._models.experts import Experts
from jaxops._models.hugging_face.settings import Settings
from jaxops._models.hugging_face.tensors import Reader

_MOST_EXPERTS = 2**16  # Their names are listed before the weights can show the number to be wrong.


def count_experts(settings: Settings, own_name: str, least: int = 1) -> int:
    """`own_name` is the family's for their number. transformers also takes two others."""
    spellings = [name for name in ("num_local_experts", "num_experts") if settings.stated.get(name)]
    return settings.size(spellings[0] if spellings else own_name, least, _MOST_EXPERTS)


def read_experts(mlp: Reader, count: int, width: int, hidden: int, *, biased: bool) -> Experts:
    gate, experts = mlp.under("gate").in_float32(), mlp.under("experts")
    if experts.has("gate_up_proj"):  # transformers can also save them stacked, as it holds them.
        gate_up = jax.device_put(experts.read("gate_up_proj", count, 2 * hidden, width))
        down = jax.device_put(experts.read("down_proj", count, width, hidden))
    else:
        halves = {f"{i}.{half}_proj.weight": hidden for i in range(count) for half in ("gate", "up")}
        gate_up = experts.joined(halves, width, stacks=count)
        down = experts.joined({f"{i}.down_proj.weight": width for i in range(count)}, hidden, stacks=count)
    return Experts(
        router=jax.device_put(gate.read("weight", count, width)),
        router_bias=jax.device_put(gate.read("e_score_correction_bias", count)) if biased else None,
        gate_up=gate_up,
        down=down,
    )
