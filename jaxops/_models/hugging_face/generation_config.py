"""A model's generation settings, with the defaults that transformers gives those that it leaves out."""

import math
import reprlib
from collections.abc import Callable

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files
from jaxops._models.hugging_face.quiet_transformers import transformers

_APPLIED = (
    "eos_token_id",
    "max_length",
    "max_new_tokens",
    "repetition_penalty",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
)
# Names that begin so change no token.
_HARMLESS = (
    # How transformers computes, and what it returns.
    *("_", "transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"),
    *("cache_", "max_cache_len", "output_", "return_dict_in_generate", "compile_config", "disable_compile"),
    *("continuous_batching_config", "prefill_chunk_size", "renormalize_logits", "remove_invalid_values"),
    # Speculative decoding.
    *("use_mtp", "speculation_type", "num_assistant_tokens", "prompt_lookup_num_tokens", "target_lookbehind"),
    *("max_matching_ngram_size", "assistant_confidence", "assistant_early_exit", "assistant_lookbehind"),
    # These matter only beside `num_beams`, which is refused.
    *("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty", "low_memory"),
)
_ONLY_IN_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_ONLY_WHEN_GREEDY = ("penalty_alpha",)
# The numbers that turn a setting off. Older configs write these out.
_OFF = {
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "penalty_alpha": (0,),
    "min_p": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "typical_p": (1,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
}


class GenerationSettings:
    """Each setting is checked when it is read, so one that an option overrides may hold anything."""

    def __init__(self, folder: files.Folder) -> None:
        text_part = folder.config.get("text_config")
        # Older models keep their generation settings in config.json.
        self._of_config = _without_nulls(text_part if isinstance(text_part, dict) else {})
        self._of_config |= _without_nulls(folder.config)
        self.file, self._stated = "config.json", self._of_config
        if (path := folder.path / "generation_config.json").exists():
            self.file, self._stated = path.name, _without_nulls(files.read_json(path))

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer. config.json names them if generation_config.json does not."""
        file = self.file if "eos_token_id" in self._stated else "config.json"
        stated = (self._of_config | self._stated).get("eos_token_id", [])
        entries = stated if isinstance(stated, list) else [stated]
        if not all(_is_number(entry) and entry % 1 == 0 for entry in entries):
            raise _invalid(file, "eos_token_id", stated, "a token's number, or a list of them")
        return frozenset(map(int, entries))

    @property
    def samples(self) -> bool:
        if (value := self._stated.get("do_sample", False)) not in (False, True):
            raise _invalid(self.file, "do_sample", value, "true or false")
        return bool(value)

    @property
    def temperature(self) -> float:
        return self._number("temperature", 1.0, "a number from 0", lambda x: x >= 0)

    @property
    def top_p(self) -> float:
        return self._number("top_p", 1.0, "a number from 0", lambda x: x >= 0)

    @property
    def top_k(self) -> int:
        return int(self._number("top_k", 50, "a whole number from 0", lambda x: x >= 0 and x % 1 == 0))

    @property
    def repetition_penalty(self) -> float:
        return self._number("repetition_penalty", 1.0, "a number above 0", lambda x: x > 0)

    def most_new_tokens(self, prompt_length: int) -> int | None:
        """None if the model sets no limit. `max_length` counts the prompt, so this can be 0 or less."""
        for name, counted in (("max_new_tokens", 0), ("max_length", prompt_length)):
            if name in self._stated:
                most = self._number(name, 0, "a whole number above 0", lambda x: x > 0 and x % 1 == 0)
                return int(most) - counted
        return None

    def unsupported(self, is_sampling: bool) -> list[str]:
        """`name=value` of each other setting that would change the answer in transformers."""
        # The class gives the settings' names. It is not given their values, of which it refuses some.
        known = transformers.GenerationConfig().to_dict()
        idle = _ONLY_WHEN_GREEDY if is_sampling else _ONLY_IN_SAMPLING
        return [
            f"{name}={reprlib.repr(value)}"
            for name, value in self._stated.items()
            if name in known
            and name not in _APPLIED + idle
            and (not name.startswith(_HARMLESS) or (name, value) == ("cache_implementation", "quantized"))
            and value is not False
            and value not in ([], {}, *_OFF.get(name, ()))
        ]

    def _number(self, name: str, default: float, expected: str, accepts: Callable[[float], bool]) -> float:
        value = self._stated.get(name, default)
        if not _is_number(value) or not accepts(value):
            raise _invalid(self.file, name, value, expected)
        return value


def _without_nulls(settings: files.Json) -> files.Json:
    return {name: value for name, value in settings.items() if value is not None}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _invalid(file: str, name: str, value: object, expected: str) -> CommandError:
    return CommandError(f"{file} has {name}={reprlib.repr(value)}; expected {expected}")
