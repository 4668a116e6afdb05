"""Reads the prompts of `jaxops generate`, and checks that the model can answer them."""

import io
import sys
from collections.abc import Sequence

from jaxops._models.errors import CommandError
from jaxops._models.llama import Config

_MOST_CHARACTERS = 4 << 20  # About a million tokens. A pipe may never end.


def read(arguments: Sequence[str]) -> list[str]:
    """The prompts, with standard input in the place of a `-`."""
    if arguments.count("-") > 1:
        raise CommandError("only one prompt can be -, since standard input is read once")
    prompts = [_read_standard_input() if argument == "-" else argument for argument in arguments]
    for number, prompt in enumerate(prompts, 1):
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise CommandError(f"prompt {number} holds bytes that are not valid text in this locale")
    return prompts


def _read_standard_input() -> str:
    """With plain line ends, and without the last one, which `echo` and editors add."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        prompt = sys.stdin.read(_MOST_CHARACTERS + 1) if sys.stdin else ""
    except UnicodeDecodeError as error:
        raise CommandError(
            f"standard input is not UTF-8 text ({error.reason}); convert it to UTF-8"
        ) from None
    if "\0" in prompt:
        raise CommandError("standard input is not UTF-8 text (it holds NUL); convert it to UTF-8")
    if len(prompt) > _MOST_CHARACTERS:
        raise CommandError(f"standard input is too long: it has more than {_MOST_CHARACTERS} characters")
    if not (prompt := prompt.removesuffix("\n")):
        raise CommandError("the prompt - stands for standard input, which is empty")
    return prompt


def check(number: int, ids: Sequence[int], config: Config, max_new_tokens: int) -> None:
    if not ids:
        raise CommandError(f"prompt {number} is empty, so there is nothing to continue")
    if max(ids) >= config.vocabulary:
        raise CommandError(
            f"prompt {number} has the token {max(ids)}, but the model knows {config.vocabulary}"
        )
    if (room := config.max_positions - len(ids)) < max_new_tokens:
        fix = f"shorten it or pass --max-new-tokens {room}" if room > 0 else "shorten it"
        raise CommandError(
            f"prompt {number} is too long: its {len(ids)} tokens and {max_new_tokens} new ones "
            f"exceed the model's {config.max_positions} positions; {fix}"
        )
