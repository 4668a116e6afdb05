"""Reads a Hugging Face checkpoint into the decoder's `Config` and `Model`, without PyTorch."""

import contextlib
import pathlib
from typing import Any

import jax
import jax.numpy as jnp  # Importing jax also teaches NumPy the bfloat16 that safetensors asks it for.
import numpy as np
import safetensors
from jax.typing import DTypeLike

from jaxops._cli import CommandError
from jaxops.examples import files
from jaxops.examples.llama import Config, Layer, Model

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


def read_config(folder: pathlib.Path) -> Config:
    raw = files.read_json(folder / "config.json")
    family, named = raw.get("model_type"), raw.get("architectures")
    if not any(family == key and named in (None, [value]) for key, value in _ARCHITECTURES.items()):
        supported = " and ".join(_ARCHITECTURES.values())
        raise CommandError(f"unsupported architecture {named or family}; the decoder runs {supported}")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise CommandError(f"config.json has the RoPE settings {rope!r}; expected a JSON object")
    for name, expected in _FIXED.items():
        if (value := rope.get(name, raw.get(name))) not in (None, expected):
            raise CommandError(f"unsupported config option {name}={value!r}; the decoder needs {expected!r}")

    width, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads, head_dim = _size(raw, "num_key_value_heads", heads), _size(raw, "head_dim", width // heads)
    if heads % kv_heads or head_dim % 2:
        raise CommandError(
            f"config.json has {heads} heads over num_key_value_heads={kv_heads}, of head_dim={head_dim}; "
            "the heads must divide, and their size must be even"
        )
    windowed = family == "mistral" and raw.get("sliding_window", 4096) is not None
    return Config(
        layers=_size(raw, "num_hidden_layers"),
        width=width,
        hidden=_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=_size(raw, "vocab_size"),
        max_positions=_size(raw, "max_position_embeddings", 2048),
        norm_eps=_number(raw, "rms_norm_eps", 1e-6),
        frequencies=_frequencies({"rope_theta": raw.get("rope_theta"), **rope}, head_dim),
        window=_size(raw, "sliding_window", 4096) if windowed else None,
        tied=bool(raw.get("tie_word_embeddings")),
    )


def _number(raw: dict[str, Any], name: str, default: float | None = None) -> float:
    value = default if raw.get(name) is None else raw[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < np.inf:
        raise CommandError(f"config.json has {name}={value!r}; expected a number above 0")
    return value


def _size(raw: dict[str, Any], name: str, default: int | None = None) -> int:
    if (value := _number(raw, name, default)) % 1:
        raise CommandError(f"config.json has {name}={value!r}; expected a whole number")
    return int(value)


def _frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    # In float32, as the models were trained.
    base = 1 / np.float32(_number(rope, "rope_theta", 1e4)) ** (
        np.arange(0, head_dim, 2, dtype="f") / head_dim
    )
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        base = base / _number(rope, "factor")
    elif kind == "llama3":  # Slow channels are stretched, fast ones kept, and those between are blended.
        turns = _number(rope, "original_max_position_embeddings") * base / (2 * np.pi)
        kept = np.interp(turns, [_number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")], [0, 1])
        base = base * (kept + (1 - kept) / _number(rope, "factor"))
    elif kind != "default":
        raise CommandError(
            f"unsupported config option rope_scaling={kind!r}; the decoder has linear and llama3"
        )
    return tuple(base.tolist())


def default_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def read_model(folder: pathlib.Path, config: Config, dtype: DTypeLike) -> Model:
    index = files.read_json(folder / "model.safetensors.index.json", optional=True)
    with contextlib.ExitStack() as stack:
        owners: dict[str, Any] = {}
        for name in sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]:
            try:
                file = stack.enter_context(safetensors.safe_open(folder / name, "numpy"))
            except (OSError, safetensors.SafetensorError) as error:
                raise CommandError(f"cannot read the weights in {folder / name}: {error}") from None
            owners |= dict.fromkeys(file.keys(), file)
        return _assemble(owners, config, dtype)


def _assemble(owners: dict[str, Any], config: Config, dtype: DTypeLike) -> Model:
    def read(name: str, *shape: int) -> np.ndarray[Any, Any]:
        if (key := f"{name}.weight") not in owners:
            raise CommandError(f"the weights have no {key}, which config.json calls for")
        stored = owners[key].get_slice(key)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() not in ("F32", "BF16", "F16"):
            found = f"{stored.get_dtype()}{stored.get_shape()}"
            raise CommandError(f"{key} is {found}, but config.json calls for floats of shape {list(shape)}")
        return owners[key].get_tensor(key)

    def place(*parts: np.ndarray[Any, Any]) -> jax.Array:
        return jnp.asarray(np.concatenate(parts).astype(jnp.dtype(dtype), copy=False))

    width, hidden = config.width, config.hidden
    q_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def layer(name: str) -> Layer:
        projections = (("q", q_width), ("k", kv_width), ("v", kv_width))
        return Layer(
            attention_norm=place(read(f"{name}.input_layernorm", width)),
            qkv=place(*(read(f"{name}.self_attn.{x}_proj", rows, width) for x, rows in projections)),
            out=place(read(f"{name}.self_attn.o_proj", width, q_width)),
            mlp_norm=place(read(f"{name}.post_attention_layernorm", width)),
            gate_up=place(*(read(f"{name}.mlp.{x}_proj", hidden, width) for x in ("gate", "up"))),
            down=place(read(f"{name}.mlp.down_proj", width, hidden)),
        )

    embedding = place(read("model.embed_tokens", config.vocabulary, width))
    return Model(
        config=config,
        embedding=embedding,
        layers=[layer(f"model.layers.{i}") for i in range(config.layers)],
        final_norm=place(read("model.norm", width)),
        unembedding=embedding if config.tied else place(read("lm_head", config.vocabulary, width)),
    )
