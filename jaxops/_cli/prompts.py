"""Reads the prompts of `jaxops generate`, and makes tokens of them that the model can read."""

import os
from collections.abc import Sequence

from jaxops._models import text_files
from jaxops._models.decoder import Config
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.text import Text

_MOST_BYTES = 16 << 20  # Millions of tokens. A pipe may never end.


def read(arguments: Sequence[str], paths: Sequence[str] = ()) -> list[str]:
    """The prompts, and then one from each file. In either list, a `-` stands for standard input."""
    if [*arguments, *paths].count("-") > 1:
        raise CommandError("only one prompt can be -, since standard input is read once")
    prompts = [_read_file("-") if argument == "-" else argument for argument in arguments]
    for number, prompt in enumerate(prompts, 1):
        check_text(f"prompt {number}", prompt)
    return prompts + [_read_file(path) for path in paths]


def check_text(name: str, argument: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in argument):
        raise CommandError(f"{name} holds bytes that are not valid text in this locale")


def _read_file(path: str) -> str:
    """Without the last line end, which `echo` and editors add."""
    name = "standard input" if path == "-" else f"--prompt-file {path}"
    content = text_files.read_start(os.path.expanduser(path), name, _MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise CommandError(f"{name} is too long: it has more than {_MOST_BYTES >> 20} MiB")
    if prompt := text_files.decode(content, name).removesuffix("\n"):
        return prompt
    raise CommandError(
        f"the prompt - stands for {name}, which is empty" if path == "-" else f"{name} is empty"
    )


def encode(
    number: int, prompt: str, tokenizer: Text, config: Config, raw: bool, system: str | None
) -> list[int]:
    text = prompt if raw else tokenizer.as_chat(prompt, system)
    if tokenizer.surely_exceeds(config.max_positions, text):
        raise CommandError(
            f"prompt {number} is too long: its {len(prompt)} characters make more tokens than the model's "
            f"{config.max_positions} positions; shorten it"
        )
    ids = tokenizer.encode(text, add_special_tokens=raw)
    if not ids:
        raise CommandError(f"prompt {number} is empty, so there is nothing to continue")
    if max(ids) >= config.vocabulary:
        raise CommandError(
            f"prompt {number} has the token {max(ids)}, but the model knows {config.vocabulary}; "
            "check that the tokenizer's files are this model's"
        )
    return ids
