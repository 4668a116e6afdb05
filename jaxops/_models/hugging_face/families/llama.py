"""Llama and Mistral, and the parts of their checkpoints that other families repeat."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxops._models.decoder import Config
from jaxops._models.experts import Experts
from jaxops._models.hugging_face import rope_config
from jaxops._models.hugging_face.families.recipe import ReadNorm, Recipe
from jaxops._models.hugging_face.settings import Settings, as_rotated_size, invalid
from jaxops._models.hugging_face.tensors import Reader
from jaxops._models.llama import Layer


def read(settings: Settings) -> Recipe:
    settings.require(hidden_act="silu", attention_bias=False, mlp_bias=False, rope_interleaved=False)
    fields = grouped_heads(settings)
    rope, max_positions, _ = rope_config.read(settings, fields["head_dim"])
    if settings.family == "llama":
        settings.kinds("layer_types", ["full_attention"])
    else:
        window = settings.size_or_none("sliding_window")
        fields |= window_layers(settings, window, lambda _: window is not None)
    config = Config(**fields, rope=rope, max_positions=max_positions)
    return Recipe(config, lambda reader, _: read_layer(reader, config))


def head_dim(settings: Settings) -> int:
    share = settings.size("hidden_size") // settings.size("num_attention_heads")
    return as_rotated_size(
        "head_dim", share if settings.get("head_dim") is None else settings.size("head_dim")
    )


def grouped_heads(settings: Settings) -> dict[str, Any]:
    """`Settings.common`, and the key heads' number and size."""
    fields = settings.common()
    kv_heads = settings.size_or_none("num_key_value_heads") or fields["heads"]
    if fields["heads"] % kv_heads:
        raise invalid("num_key_value_heads", kv_heads, f"a divisor of the {fields['heads']} heads")
    return fields | {"kv_heads": kv_heads, "head_dim": head_dim(settings)}


def window_layers(
    settings: Settings, window: int | None, is_sliding: Callable[[int], bool]
) -> dict[str, Any]:
    """The fields of `Config` for a mix of layers. `is_sliding` decides where `layer_types` is not stated."""
    kinds = settings.kinds("layer_types", ("full_attention", "sliding_attention"))
    layers = range(settings.layers)
    full = frozenset(i for i in layers if (kinds[i] == "full_attention" if kinds else not is_sliding(i)))
    if len(full) == len(layers):
        return {}
    if window is None:
        raise invalid("sliding_window", None, "a window in use, for the layers of sliding_attention")
    return {"window": window, "full_layers": full}


def read_layer(
    reader: Reader,
    config: Config,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    head_norms: bool = False,
    norm: ReadNorm = Reader.weight,
    mlp_norm: str = "post_attention_layernorm",
    experts: Experts | None = None,
) -> Layer:
    attention = reader.under("self_attn")
    width, dim = config.width, config.head_dim
    rows = {"q_proj": config.heads * dim, "k_proj": config.kv_heads * dim, "v_proj": config.kv_heads * dim}
    return Layer(
        norm(reader, "input_layernorm", width),
        attention.joined({f"{name}.weight": count for name, count in rows.items()}, width),
        attention.weight("o_proj", width, rows["q_proj"]),
        norm(reader, mlp_norm, width),
        *(experts.gate_up, experts.down) if experts else read_mlp(reader.under("mlp"), width, config.hidden),
        attention.joined({f"{name}.bias": count for name, count in rows.items()}) if qkv_bias else None,
        attention.bias("o_proj", width) if out_bias else None,
        (norm(attention, "q_norm", dim), norm(attention, "k_norm", dim)) if head_norms else None,
        experts.router if experts else None,
    )


def read_mlp(reader: Reader, width: int, hidden: int) -> tuple[Array, Array]:
    gate_up = reader.joined({"gate_proj.weight": hidden, "up_proj.weight": hidden}, width)
    return gate_up, reader.weight("down_proj", width, hidden)
