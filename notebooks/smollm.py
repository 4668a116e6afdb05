"""SmolLM2-135M-Instruct without its attention, which each notebook supplies. Everything is float32.

A layer is `attention_inputs`, an attention, then `after_attention`. `x` is `[..., WIDTH]` throughout.
"""

import functools
import logging
import warnings
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jax import Array
from jax.typing import ArrayLike

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_DIM = 30, 576, 9, 3, 64
END_OF_TURN = 2

_ROPE_BASE = 100_000
_STORED_NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}

Params = dict[str, Any]


def _download(file: str) -> str:
    # The client's advice on widgets and tokens would otherwise stand in every notebook.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from huggingface_hub import hf_hub_download, utils
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    utils.disable_progress_bars()
    return hf_hub_download(NAME, file)


def load() -> Params:
    """The weights (a download of 270 MB, once). Those of `"layers"` are stacked, and matrices `[in, out]`."""
    stored = safetensors.numpy.load_file(_download("model.safetensors"))
    layers = {
        ours: np.stack([stored[f"model.layers.{i}.{theirs}.weight"] for i in range(LAYERS)])
        for ours, theirs in _STORED_NAMES.items()
    }
    params = {"embedding": stored["model.embed_tokens.weight"], "norm": stored["model.norm.weight"]}
    return _as_used({**params, "layers": layers})


@jax.jit
def _as_used(params: Params) -> Params:
    layers = {name: w.mT if w.ndim == 3 else w for name, w in params["layers"].items()}
    return jax.tree.map(lambda w: w.astype(jnp.float32), {**params, "layers": layers})


@functools.cache
def _tokenizer() -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(_download("tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Version 1.0 needs it.


def encode(text: str) -> list[int]:
    return list(_tokenizer().encode(text, add_special_tokens=False).ids)


def decode(tokens: list[int]) -> str:
    return _tokenizer().decode(tokens, skip_special_tokens=True)


def system_turn(text: str) -> list[int]:
    return encode(f"<|im_start|>system\n{text}<|im_end|>\n")


def user_turn(text: str) -> list[int]:
    """A question, and the opening of the assistant's answer."""
    return encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


def prose(*chapters: str, length: int) -> np.ndarray:
    """`[passages, length]` tokens of the Python language reference, which ships with Python itself."""
    tokens = encode(" ".join(word for chapter in chapters for word in topics[chapter].split()))
    return np.array(tokens[: len(tokens) // length * length], np.int32).reshape(-1, length)


def rms_norm(x: Array, gamma: ArrayLike = 1.0) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gamma


def rotate(x: Array, positions: Array) -> Array:
    """Rotary position embedding of `[..., heads, D]` at `[...]` positions."""
    first, second = jnp.split(x, 2, -1)
    half = first.shape[-1]
    angles = positions[..., None, None] * _ROPE_BASE ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def split_heads(q: Array, k: Array, v: Array, positions: Array) -> tuple[Array, Array, Array]:
    """The three projections as `[..., heads, HEAD_DIM]`, with `q` and `k` rotated."""
    q, k, v = (x.reshape(*x.shape[:-1], -1, HEAD_DIM) for x in (q, k, v))
    return rotate(q, positions), rotate(k, positions), v


def attention_inputs(layer: Params, x: Array, positions: Array) -> tuple[Array, Array, Array]:
    h = rms_norm(x, layer["attention_norm"])
    return split_heads(h @ layer["q"], h @ layer["k"], h @ layer["v"], positions)


def after_attention(layer: Params, x: Array, attended: Array) -> Array:
    x = x + attended.reshape(x.shape) @ layer["o"]
    h = rms_norm(x, layer["mlp_norm"])
    return x + (jax.nn.silu(h @ layer["gate"]) * (h @ layer["up"])) @ layer["down"]


def logits(params: Params, x: Array) -> Array:
    return jnp.einsum("...w,vw->...v", rms_norm(x, params["norm"]), params["embedding"])
