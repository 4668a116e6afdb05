"""Finds a model's family, which reads the rest of its config.json."""

import contextlib

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files, fp8, weight_files
from jaxops._models.hugging_face.families import deepseek, gemma, llama, qwen
from jaxops._models.hugging_face.families.recipe import Recipe
from jaxops._models.hugging_face.settings import Settings

_FAMILIES = {
    "llama": ("LlamaForCausalLM", llama.read),
    "mistral": ("MistralForCausalLM", llama.read),
    "ministral": ("MinistralForCausalLM", llama.read),
    "qwen2": ("Qwen2ForCausalLM", qwen.read),
    "qwen3": ("Qwen3ForCausalLM", qwen.read),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.read),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.read),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma.read_text_part),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.read),
    "deepseek_v32": ("DeepseekV32ForCausalLM", deepseek.read),
}


def read_recipe(folder: files.Folder) -> Recipe:
    stated = dict(folder.config)
    family = _family(stated)
    settings = Settings(stated, family)
    if family == "mistral" and stated.get("num_key_value_heads") is None:
        # The default is 8, which weights with a key head for each query head rule out.
        heads = settings.size("num_attention_heads")
        if _key_rows(folder) == heads * llama.head_dim(settings):
            stated["num_key_value_heads"] = heads
        else:
            stated["num_key_value_heads"] = settings.get("num_key_value_heads")
    recipe = _FAMILIES[family][1](settings)
    text_part = (stated.get("text_config") or {}) if family == "gemma3" else {}
    quantization = stated.get("quantization_config") or text_part.get("quantization_config")
    return recipe._replace(fp8_blocks=fp8.read_blocks(quantization))


def _family(stated: files.Json) -> str:
    """`model_type` chooses the decoder. `architectures` can only show that the weights have another head."""
    family, named = stated.get("model_type"), stated.get("architectures")
    architectures = [name for name, _ in _FAMILIES.values()]
    causal = not named or any(name.lower() in str(named).lower() for name in architectures)
    if not isinstance(family, str) or family not in _FAMILIES or not causal:
        found = f"{named} of model_type {family!r}" if named else f"of model_type {family!r}"
        raise CommandError(f"unsupported architecture {found}; the decoder runs {', '.join(architectures)}")
    return family


def _key_rows(folder: files.Folder) -> int | None:
    """The rows of the first layer's key projection, if the weights are at hand."""
    with contextlib.suppress(CommandError):
        if stored := weight_files.locate(folder).get("model.layers.0.self_attn.k_proj.weight"):
            return next(iter(stored.shape), None)
    return None
