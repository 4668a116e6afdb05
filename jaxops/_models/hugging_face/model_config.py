"""Reads config.json into the decoder's `Config`. transformers' classes supply whatever it leaves out."""

import contextlib
import pathlib
from typing import Any

import numpy as np

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files, weight_files
from jaxops._models.hugging_face.quiet_transformers import transformers
from jaxops._models.llama import Config

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
# Options that change the computation, each with the only value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "layer_types": None,
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)
# The numbers that each kind of RoPE must state.
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_MOST_POSITIONS = 2**31 - 1  # Positions are int32.
_LARGEST_HEAD = 2**16  # The frequencies are listed before the weights can show a size to be wrong.


def read_config(folder: pathlib.Path) -> Config:
    raw = files.read_json(folder / "config.json")
    family = _family(raw)
    _check_options(raw)
    stated = _stated_settings(raw, family)
    config_class: Any = transformers.CONFIG_MAPPING[family]

    width = stated.get("hidden_size", config_class.hidden_size)
    heads = stated.get("num_attention_heads", config_class.num_attention_heads)
    # Llama's class refuses a width that the heads do not divide, which the decoder does not mind.
    settings = config_class(**stated | {"hidden_size": width - width % heads})
    settings.standardize_rope_params()  # As transformers' models do once more, when they are built.

    head_dim = settings.head_dim
    kv_heads = settings.num_key_value_heads
    if "num_key_value_heads" not in stated and kv_heads != heads and _key_rows(folder) == heads * head_dim:
        kv_heads = heads  # Mistral's default is 8, which these weights rule out.
    if heads % kv_heads or head_dim % 2 or not 0 < head_dim <= _LARGEST_HEAD:
        raise CommandError(
            f"config.json has {heads} heads over num_key_value_heads={kv_heads}, of head_dim={head_dim}; "
            f"the heads must divide, and their size must be even and from 2 to {_LARGEST_HEAD}"
        )
    return Config(
        layers=settings.num_hidden_layers,
        width=width,
        hidden=settings.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=settings.vocab_size,
        max_positions=_max_positions(settings.rope_parameters, settings.max_position_embeddings),
        norm_eps=settings.rms_norm_eps,
        frequencies=_frequencies(settings.rope_parameters, head_dim),
        window=settings.sliding_window if family == "mistral" else None,
        tied=settings.tie_word_embeddings,
    )


def _family(raw: dict[str, Any]) -> str:
    """`model_type` chooses the decoder. `architectures` can only show that the weights have another head."""
    family, named = raw.get("model_type"), raw.get("architectures")
    causal = not named or any(name.lower() in str(named).lower() for name in _ARCHITECTURES.values())
    if not isinstance(family, str) or family not in _ARCHITECTURES or not causal:
        found = f"{named} of model_type {family!r}" if named else f"of model_type {family!r}"
        raise CommandError(
            f"unsupported architecture {found}; the decoder runs {' and '.join(_ARCHITECTURES.values())}"
        )
    return family


def _check_options(raw: dict[str, Any]) -> None:
    rope = _raw_rope(raw)
    for name, expected in _FIXED.items():
        if (value := rope.get(name, raw.get(name))) not in (None, expected):
            raise CommandError(f"unsupported config option {name}={value!r}; the decoder needs {expected!r}")


def _stated_settings(raw: dict[str, Any], family: str) -> dict[str, Any]:
    """What the decoder reads of the config, checked and in the types that transformers demands.

    The rest is left out, since transformers would refuse a model for a setting that only training uses.
    """
    stated: dict[str, Any] = {name: _size(raw, name) for name in _SIZES if raw.get(name) is not None}
    if raw.get("rms_norm_eps") is not None:
        stated["rms_norm_eps"] = float(_number(raw, "rms_norm_eps"))
    if raw.get("tie_word_embeddings") is not None:
        stated["tie_word_embeddings"] = bool(raw["tie_word_embeddings"])
    if family == "mistral" and "sliding_window" in raw:  # Here null is no default, but means no window.
        stated["sliding_window"] = None if raw["sliding_window"] is None else _size(raw, "sliding_window")
    return stated | _stated_rope(raw)


def _stated_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """Two of RoPE's numbers can also stand at the config's top level. transformers knows which one counts."""
    rope = _raw_rope(raw)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_NEEDS:
        raise CommandError(
            f"unsupported config option rope_scaling={kind!r}; the decoder has linear and llama3"
        )
    parameters = {"rope_type": kind} | {name: _number(rope, name) for name in _ROPE_NEEDS[kind]}
    stated: dict[str, Any] = {"rope_parameters": parameters}
    for name in ("rope_theta", "original_max_position_embeddings") if kind == "llama3" else ("rope_theta",):
        if name in rope:
            parameters[name] = _number(rope, name)
        if _is_positive(raw.get(name)) or (raw.get(name) is not None and name not in rope):
            stated[name] = _number(raw, name)
    return stated


def _raw_rope(raw: dict[str, Any]) -> dict[str, Any]:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise CommandError(f"config.json has the RoPE settings {rope!r}; expected a JSON object")
    return {name: value for name, value in rope.items() if value is not None}


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e38


def _number(raw: dict[str, Any], name: str) -> Any:
    if not _is_positive(value := raw.get(name)):
        raise CommandError(f"config.json has {name}={value!r}; expected a number above 0 that float32 holds")
    return value


def _size(raw: dict[str, Any], name: str) -> int:
    if (value := _number(raw, name)) % 1:
        raise CommandError(f"config.json has {name}={value!r}; expected a whole number")
    return int(value)


def _key_rows(folder: pathlib.Path) -> int | None:
    """The rows of the first layer's key projection, if the weights are at hand."""
    with contextlib.suppress(CommandError), weight_files.opened(weight_files.sources(folder)[0]) as owners:
        if (key := "model.layers.0.self_attn.k_proj.weight") in owners:
            return next(iter(owners[key].get_slice(key).get_shape()), None)
    return None


def _max_positions(rope: dict[str, Any], stated: int) -> int:
    """Linear scaling stretches the stated length by its factor. With llama3 that is the stretched length."""
    factor = max(rope["factor"], 1) if rope["rope_type"] == "linear" else 1
    return min(int(stated * factor), _MOST_POSITIONS)


def _frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    """transformers computes these with PyTorch, and in float32, as the models were trained."""
    base = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, head_dim, 2, dtype="f") / head_dim)
    if rope["rope_type"] == "linear":
        base = base / rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Slow channels are stretched, fast ones kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * base / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        base = base * (kept + (1 - kept) / rope["factor"])
    return tuple(base.tolist())
