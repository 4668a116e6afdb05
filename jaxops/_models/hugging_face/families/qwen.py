"""Qwen: Llama's layer, in Qwen2 with biases, and in Qwen3 with a norm on each head and perhaps experts."""

from typing import Any

from jaxops._models.decoder import Config
from jaxops._models.experts import Routing
from jaxops._models.hugging_face import rope_config
from jaxops._models.hugging_face.families import llama
from jaxops._models.hugging_face.families.experts import count_experts, read_experts
from jaxops._models.hugging_face.families.recipe import Recipe
from jaxops._models.hugging_face.settings import Settings, invalid
from jaxops._models.hugging_face.tensors import Reader
from jaxops._models.llama import Layer


def read(settings: Settings) -> Recipe:
    settings.require(hidden_act="silu", dual_chunk_attention_config=None)
    is_mixture = settings.family == "qwen3_moe"
    fields = llama.grouped_heads(settings)
    rope, max_positions, _ = rope_config.read(settings, fields["head_dim"])
    window = settings.size_or_none("sliding_window") if settings.flag("use_sliding_window") else None
    if is_mixture:  # transformers gives all of its layers the window, or none.
        settings.kinds("layer_types", ["full_attention" if window is None else "sliding_attention"])
        fields["window"] = window
    else:
        first_sliding = settings.layers if window is None else settings.size("max_window_layers", least=0)
        fields |= llama.window_layers(settings, window, lambda layer: layer >= first_sliding)
    routing = _read_routing(settings) if is_mixture else None
    with_experts = _layers_with_experts(settings) if routing else set()
    expert_hidden = settings.size("moe_intermediate_size") if routing else 0
    config = Config(**fields, rope=rope, max_positions=max_positions, routing=routing)

    options: dict[str, Any] = {"qkv_bias": True}
    if settings.family != "qwen2":
        biased = settings.flag("attention_bias")
        options = {"qkv_bias": biased, "out_bias": biased, "head_norms": True}

    def read_layer(reader: Reader, index: int) -> Layer:
        experts = None
        if routing and index in with_experts:
            mlp = reader.under("mlp")
            experts = read_experts(mlp, routing.experts, config.width, expert_hidden, biased=False)
        return llama.read_layer(reader, config, experts=experts, **options)

    return Recipe(config, read_layer)


def _read_routing(settings: Settings) -> Routing | None:
    if not (experts := count_experts(settings, "num_experts", least=0)):
        return None
    per_token = settings.size("num_experts_per_tok", most=experts)
    return Routing(
        experts=experts, per_token=per_token, normalised=settings.flag("norm_topk_prob"), softmax=True
    )


def _layers_with_experts(settings: Settings) -> set[int]:
    step, dense = settings.size("decoder_sparse_step"), settings.get("mlp_only_layers") or []
    if not isinstance(dense, list) or not all(type(layer) in (int, float) for layer in dense):
        raise invalid("mlp_only_layers", dense, "a list of layers' numbers")
    return set(range(step - 1, settings.layers, step)) - set(dense)
