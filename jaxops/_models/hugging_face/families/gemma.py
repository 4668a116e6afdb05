"""Gemma 3, alone or as the text part of a model that also sees images."""

import jax
from jax import Array

from jaxops._models.gemma import Config, Layer
from jaxops._models.hugging_face import rope_config
from jaxops._models.hugging_face.families import llama
from jaxops._models.hugging_face.families.recipe import Recipe
from jaxops._models.hugging_face.settings import Settings, invalid
from jaxops._models.hugging_face.tensors import Reader

_DEFAULT_PATTERN = 6  # Every sixth layer is full.


def read_text_part(settings: Settings) -> Recipe:
    """As in transformers, the head belongs to the outer model, which puts no cap on its logits."""
    text = settings.stated.get("text_config") or {}
    if not isinstance(text, dict) or text.get("model_type", "gemma3_text") != "gemma3_text":
        raise invalid("text_config", text, "the config of a gemma3_text")
    head = {"tie_word_embeddings": settings.flag("tie_word_embeddings"), "final_logit_softcapping": None}
    return read(Settings(text | head, "gemma3_text"))


def read(settings: Settings) -> Recipe:
    settings.require(hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    fields = llama.grouped_heads(settings)
    pattern = settings.size_or_none("sliding_window_pattern") or _DEFAULT_PATTERN
    window = settings.size_or_none("sliding_window")
    fields |= llama.window_layers(settings, window, lambda layer: (layer + 1) % pattern > 0)
    full, sliding = _read_ropes(settings, fields["head_dim"])
    is_capped = settings.get("final_logit_softcapping") is not None
    config = Config(
        **fields,
        rope=full.rope,
        window_rope=sliding.rope,
        max_positions=min(full.max_positions, sliding.max_positions),
        embedding_scale=fields["width"] ** 0.5,
        attention_scale=settings.number("query_pre_attn_scalar") ** -0.5,
        logit_cap=settings.number("final_logit_softcapping") if is_capped else None,
    )
    biased = settings.flag("attention_bias")

    def read_layer(reader: Reader, _: int) -> Layer:
        inner = llama.read_layer(
            reader,
            config,
            qkv_bias=biased,
            out_bias=biased,
            head_norms=True,
            norm=_read_norm,
            mlp_norm="pre_feedforward_layernorm",
        )
        return Layer(
            inner,
            attended_norm=_read_norm(reader, "post_attention_layernorm", config.width),
            mlp_output_norm=_read_norm(reader, "post_feedforward_layernorm", config.width),
        )

    warning = None
    if cap := settings.get("attn_logit_softcapping"):
        warning = f"config.json has attn_logit_softcapping={cap!r}, which Gemma 3 ignores, as in transformers"
    return Recipe(config, read_layer, _read_norm, warning=warning)


def _read_ropes(settings: Settings, dim: int) -> tuple[rope_config.Scaled, rope_config.Scaled]:
    """Of the full and the sliding layers. Older configs have two bases, and a scaling for the full ones."""
    by_kind = rope_config.as_object("rope_parameters", settings.stated.get("rope_parameters"))
    if by_kind and not by_kind.keys() & {"full_attention", "sliding_attention"}:
        raise invalid("rope_parameters", by_kind, "entries for full_attention and sliding_attention")

    def read_rope(kind: str, old_base: str, default_base: float, scaling: object) -> rope_config.Scaled:
        stated = {"rope_theta": settings.stated.get(old_base, default_base)}
        stated |= rope_config.as_object(f"rope_parameters.{kind}", by_kind.get(kind))
        stated |= rope_config.as_object("rope_scaling", scaling)
        return rope_config.scaled(stated, dim, settings.size("max_position_embeddings"))

    return (
        read_rope("full_attention", "rope_theta", 1e6, settings.stated.get("rope_scaling")),
        read_rope("sliding_attention", "rope_local_base_freq", 1e4, None),
    )


def _read_norm(reader: Reader, module: str, size: int) -> Array:
    """A gain is stored as its distance from 1, and 16 bits would lose much of that in the sum."""
    return jax.device_put(1 + reader.in_float32().read(f"{module}.weight", size))
