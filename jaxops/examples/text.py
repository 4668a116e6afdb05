"""A model's tokenizer, chat template and stop tokens."""

import datetime
import json
import pathlib
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from jaxops._cli import CommandError
from jaxops.examples import files


class Text:
    def __init__(self, folder: pathlib.Path) -> None:
        definition = files.read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
            # From version 1.0 on, only a compiled tokenizer encodes.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # Older versions raise nothing more specific.
            raise CommandError(f"cannot load {folder / 'tokenizer.json'}: {error}") from None

        settings = files.read_json(folder / "tokenizer_config.json", optional=True)
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        path = folder / "chat_template.jinja"
        template = files.read_text(path) if path.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self._template: str | None = template

        stop = files.read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
        stop = files.read_json(folder / "config.json").get("eos_token_id") if stop is None else stop
        self.stop_ids = frozenset(
            x for x in (stop if isinstance(stop, list) else [stop]) if isinstance(x, int)
        )

    def encode(self, prompt: str, raw: bool) -> list[int]:
        # A chat template writes its own special tokens.
        return list(
            self._tokenizer.encode(prompt if raw else self._as_chat(prompt), add_special_tokens=raw).ids
        )

    def continuation(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
        """The text of `ids`. Some tokenizers drop a leading space unless they see what came before."""
        context = list(prompt_ids[-4:])
        new = [i for i in ids if i not in self.stop_ids]
        before, whole = (
            self._tokenizer.decode(x, skip_special_tokens=True) for x in (context, context + new)
        )
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(new)

    def _as_chat(self, prompt: str) -> str:
        if not self._template:
            raise CommandError("the model has no chat template; pass --raw to continue the prompt as it is")
        # The template comes with the model, so it runs in a sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return environment.from_string(self._template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=_raise,
                strftime_now=datetime.datetime.now().strftime,
                **self._special_tokens,
            )
        except jinja2.TemplateError as error:
            raise CommandError(f"the model's chat template failed ({error}); pass --raw to skip it") from None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
