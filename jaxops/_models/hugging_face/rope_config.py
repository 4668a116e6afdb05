"""Reads RoPE's settings, in their old and new spellings, and finds its frequencies."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxops._models.hugging_face.files import Json
from jaxops._models.hugging_face.settings import Settings, as_number, invalid, unsupported
from jaxops._models.parts import Rope

_KINDS = ("default", "linear", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"
_MOST_POSITIONS = 2**31 - 1  # Positions are int32.

Frequencies = NDArray[np.floating]


class Scaled(NamedTuple):
    rope: Rope
    max_positions: int
    logit_gain: float = 1.0
    """The factor that DeepSeek's `mscale_all_dim` puts on the attention's scale."""


def read(settings: Settings, dim: int) -> Scaled:
    """For a model whose layers share one RoPE, of `dim` channels. Some numbers may stand at the top level."""
    name = "rope_scaling" if settings.stated.get("rope_scaling") else "rope_parameters"
    stated = as_object(name, settings.stated.get(name))
    if any(isinstance(value, dict) for value in stated.values()):
        raise unsupported(f"{name} for each type of layer", f"has one RoPE for {settings.family}")
    if stated.get("rope_theta") is None:
        theta = settings.get("rope_theta")
        stated["rope_theta"] = settings.get("default_theta") if theta is None else theta
    if settings.get(_ORIGINAL) is not None:
        stated[_ORIGINAL] = settings.get(_ORIGINAL)
    return scaled(stated, dim, settings.size("max_position_embeddings"))


def as_object(name: str, value: Any) -> Json:
    """A copy of a JSON object of RoPE's settings, with `type` under its newer name."""
    if value and not isinstance(value, dict):
        raise invalid(name, value, "RoPE's settings as a JSON object")
    stated = dict(value or {})
    if stated.get("rope_type") is None and stated.get("type") is not None:
        stated["rope_type"] = stated["type"]
    return stated


def scaled(stated: Json, dim: int, positions: int) -> Scaled:
    """`positions` is `max_position_embeddings`, which some configs state before stretching and some after."""
    kind = "default" if stated.get("rope_type") is None else stated["rope_type"]
    if kind not in _KINDS:
        raise unsupported(f"rope_scaling={kind!r}", "has linear, llama3 and yarn")
    if (share := stated.get("partial_rotary_factor")) not in (None, 1):
        raise unsupported(f"partial_rotary_factor={share!r}", "needs 1.0")

    def number(name: str, default: float | None = None) -> float:
        value = default if stated.get(name) is None else stated[name]
        return as_number(name if name == "rope_theta" else f"rope_scaling={kind!r} with {name}", value)

    def unless_zero(name: str, default: float) -> float:
        return number(name) if stated.get(name) else default

    # In float32, as transformers computes them and as the models were trained.
    theta = number("rope_theta")
    base = 1 / np.float32(theta) ** (np.arange(0, dim, 2, dtype="f") / dim)
    if kind == "default":
        return Scaled(Rope(tuple(base.tolist())), min(positions, _MOST_POSITIONS))

    # Each scaling keeps a share of every frequency, and divides the rest by the factor.
    original = positions if kind == "linear" else number(_ORIGINAL, positions)
    factor = number("factor", positions / original if kind == "yarn" and "factor" in stated else None)
    all_channels = unless_zero("mscale_all_dim", 0)
    gain = 1.0
    if kind == "linear":
        frequencies = base / factor
    elif kind == "llama3":
        turns = original * base / (2 * np.pi)
        kept = np.interp(turns, [number("low_freq_factor"), number("high_freq_factor")], [0, 1])
        frequencies = base * (kept + (1 - kept) / factor)
    else:
        if theta <= 1:
            raise invalid("rope_theta", theta, "more than 1 for YaRN")
        fast, slow = unless_zero("beta_fast", 32), unless_zero("beta_slow", 1)
        stretched = _yarn_ramp(dim, theta, original, fast, slow, bool(stated.get("truncate", True)))
        frequencies = base * (1 - stretched) + base / factor * stretched
        gain = _yarn_gain(factor, 1)
        if all_channels and (rotated := unless_zero("mscale", 0)):
            gain = _yarn_gain(factor, rotated) / _yarn_gain(factor, all_channels)
        gain = number("attention_factor", gain)

    reach = positions if kind == "llama3" else max(positions, int(original * factor))
    rope = Rope(tuple(frequencies.tolist()), gain)
    return Scaled(rope, min(reach, _MOST_POSITIONS), _yarn_gain(factor, all_channels) ** 2)


def _yarn_ramp(dim: int, theta: float, length: float, fast: float, slow: float, whole: bool) -> Frequencies:
    """YaRN (https://arxiv.org/abs/2309.00071): the share of each frequency that is stretched.

    It is 0 for pairs that turn more than `fast` times in `length` positions, and 1 for less than `slow`.
    """
    first, last = (dim / 2 * math.log(length / (2 * math.pi * turns), theta) for turns in (fast, slow))
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.clip((np.arange(dim // 2, dtype="f") - first) / (last - first or 1e-3), 0, 1)


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
