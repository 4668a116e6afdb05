"""Loads a model's tokenizer with transformers, and never with code that the model brings."""

import codecs
import contextlib
import json
import pathlib
import tempfile
from typing import Any

import tokenizers

from jaxops._cli import CommandError
from jaxops.examples import display, files, tokenizer_format
from jaxops.examples.quiet_transformers import transformers

_LOCAL_ONLY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def load(folder: pathlib.Path) -> Any:
    """The tokenizer that `AutoTokenizer` gives or, where that fails, the one that tokenizer.json defines."""
    config = files.read_json(folder / "config.json")
    settings = files.read_json(folder / "tokenizer_config.json", optional=True)
    settings.pop("auto_map", None)  # It names the model's own code.
    if (template := folder / "chat_template.jinja").exists():
        settings["chat_template"] = files.read_text(template)
    definition, backend = _read_definition(folder / "tokenizer.json")

    # transformers reads only folders, and refuses a byte-order mark or takes it for text. So it gets a clean
    # copy, which also holds no Python file.
    with tempfile.TemporaryDirectory(prefix="jaxops-") as name:
        copy = pathlib.Path(name)
        _copy_files(folder, copy)
        (copy / "tokenizer.json").write_text(json.dumps(definition), "utf-8")
        (copy / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
        try:
            tokenizer = _of_its_class(copy, config, settings, backend)
            if tokenizer is None:
                tokenizer = transformers.TokenizersBackend.from_pretrained(copy, **_LOCAL_ONLY)
            tokenizer.encode("")  # Some settings fail only when they are used.
        except Exception as error:  # A setting of the wrong type can raise anything.
            display.warn(
                f"using only tokenizer.json, the chat template and the named tokens of {folder}, since "
                f"transformers refuses its tokenizer's settings ({type(error).__name__}: {error})"
            )
            tokenizer = _without_settings(backend, settings)
    return tokenizer


def _read_definition(path: pathlib.Path) -> tuple[dict[str, Any], tokenizers.Tokenizer]:
    stored = files.read_json(path)
    try:
        definition = tokenizer_format.as_format_1(stored) | {"truncation": None, "padding": None}
        return definition, tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise CommandError(f"cannot load {path}: {error}") from None


def _copy_files(folder: pathlib.Path, copy: pathlib.Path) -> None:
    for pattern in files.TOKENIZER:
        for path in filter(pathlib.Path.is_file, folder.glob(pattern)):
            target = copy / path.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))


def _of_its_class(
    copy: pathlib.Path, config: dict[str, Any], settings: dict[str, Any], backend: tokenizers.Tokenizer
) -> Any | None:
    """The tokenizer of the declared class. None if there is none, or it is of another kind than `backend`.

    A class such as `LlamaTokenizer` takes only the vocabulary from tokenizer.json, and builds its own steps
    around it. Around another kind of vocabulary, those drop text without an error.
    """
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not declared:
        return None
    # With the config given, transformers does not read config.json, which its classes may refuse.
    family = transformers.AutoConfig.for_model(config["model_type"], tokenizer_class=declared)
    with contextlib.suppress(Exception):  # A class may need a package or a file that is not there.
        tokenizer = transformers.AutoTokenizer.from_pretrained(copy, config=family, **_LOCAL_ONLY)
        if type(tokenizer.backend_tokenizer.model) is type(backend.model):
            return tokenizer
    display.warn(f"using tokenizer.json as it is, since the tokenizer_class {declared} cannot load it")
    return None


def _without_settings(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> Any:
    """The tokenizer of tokenizer.json, with what a chat template needs of tokenizer_config.json."""
    named = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, **{name: token for name, token in named.items() if isinstance(token, str)}
    )
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {str(x.get("name")): x.get("template") for x in template if isinstance(x, dict)}
    tokenizer.chat_template = template
    return tokenizer
