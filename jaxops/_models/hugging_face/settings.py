"""The entries of config.json, each checked as it is read. transformers' classes supply the defaults.

Only what a decoder reads is checked, since transformers would refuse a model for a setting that only
training uses.
"""

import reprlib
from collections.abc import Collection
from typing import Any

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.files import Json
from jaxops._models.hugging_face.quiet_transformers import transformers

# Tables of these sizes are made before the weights can show a size to be wrong.
_MOST_LAYERS = _LARGEST_HEAD = 2**16


class Settings:
    """An entry that is absent or null has the default of `family`, unless a method says otherwise."""

    def __init__(self, stated: Json, family: str) -> None:
        self.stated = stated
        self.family = family
        self._defaults = transformers.CONFIG_MAPPING[family]

    def get(self, name: str) -> Any:
        value = self.stated.get(name)
        return getattr(self._defaults, name, None) if value is None else value

    def is_null(self, name: str) -> bool:
        return name in self.stated and self.stated[name] is None

    def flag(self, name: str) -> bool:
        if (value := self.get(name)) not in (None, False, True):
            raise invalid(name, value, "true or false")
        return bool(value)

    def number(self, name: str) -> float:
        return as_number(name, self.get(name))

    def size(self, name: str, least: int = 1, most: int | None = None) -> int:
        value = self.get(name)
        if type(value) not in (int, float) or not least <= value < 1e38 or value % 1:
            raise invalid(name, value, f"a whole number from {least}")
        if most is not None and value > most:
            raise invalid(name, value, f"at most {most}")
        return int(value)

    def size_or_none(self, name: str, least: int = 1) -> int | None:
        """For an entry where null is no default, but means that there is none."""
        return None if self.is_null(name) or self.get(name) is None else self.size(name, least)

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=_MOST_LAYERS)

    def kinds(self, name: str, known: Collection[str]) -> list[str] | None:
        """An entry that lists one of the `known` words for each layer, if it is stated."""
        kinds = self.stated.get(name)
        if kinds is None:
            return None
        if not isinstance(kinds, list) or len(kinds) != self.layers:
            raise invalid(name, kinds, f"a list with an entry for each of {self.layers} layers")
        for kind in kinds:
            if not isinstance(kind, str) or kind not in known:
                raise unsupported(f"{name} with {reprlib.repr(kind)}", f"has {' and '.join(known)}")
        return kinds

    def require(self, **expected: object) -> None:
        """For options that change the computation, each with the only value that the decoder implements."""
        for name, only in expected.items():
            if (value := self.stated.get(name)) not in (None, only):
                raise unsupported(f"{name}={reprlib.repr(value)}", f"needs {only!r}")

    def common(self) -> dict[str, Any]:
        """The fields of a decoder's `Config` that every family states alike."""
        self.require(per_layer_config=None, partial_rotary_factor=1.0)
        return {
            "family": self.family,
            "layers": self.layers,
            "width": self.size("hidden_size"),
            "hidden": self.size("intermediate_size"),
            "heads": self.size("num_attention_heads"),
            "vocabulary": self.size("vocab_size"),
            "norm_eps": self.number("rms_norm_eps"),
            "tied": bool(self.get("tie_word_embeddings")),
        }


def as_number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e38:
        raise invalid(name, value, "a number above 0 that float32 holds")
    return float(value)


def as_rotated_size(name: str, size: int) -> int:
    if size % 2 or not 0 < size <= _LARGEST_HEAD:
        raise invalid(name, size, f"an even size from 2 to {_LARGEST_HEAD}")
    return size


def invalid(name: str, value: object, expected: str) -> CommandError:
    return CommandError(f"config.json has {name}={reprlib.repr(value)}; expected {expected}")


def unsupported(option: str, instead: str) -> CommandError:
    return CommandError(f"unsupported config option {option}; the decoder {instead}")
