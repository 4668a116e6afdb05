"""Loads a model's tokenizer with transformers, and never with code that the model brings."""

import codecs
import contextlib
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import tokenizers

from jaxops._models import display
from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files, tokenizer_format
from jaxops._models.hugging_face.quiet_transformers import transformers

_LOCAL_ONLY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def load(folder: pathlib.Path) -> tuple[Any, tokenizers.Tokenizer]:
    """transformers' tokenizer, and the bare one of tokenizer.json.

    The first is what `AutoTokenizer` gives or, where that fails, a wrapping of the second.
    """
    config = files.read_json(folder / "config.json")
    settings = files.read_json(folder / "tokenizer_config.json", optional=True)
    settings.pop("auto_map", None)  # It names the model's own code.
    if (template := folder / "chat_template.jinja").exists():
        settings["chat_template"] = files.read_text(template)
    definition, backend = _read_definition(folder / "tokenizer.json")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")

    with _clean_copy(folder, {"tokenizer.json": definition, "tokenizer_config.json": settings}) as copy:
        try:
            tokenizer = _of_class(declared, copy, config["model_type"], backend) if declared else None
            if tokenizer is None:
                tokenizer = transformers.TokenizersBackend.from_pretrained(copy, **_LOCAL_ONLY)
                if declared:
                    display.warn(f"using tokenizer.json as it is, since the class {declared} cannot load it")
            tokenizer.encode("")  # Some settings fail only when they are used.
        except Exception as error:  # A setting of the wrong type can raise anything.
            display.warn(
                f"using only tokenizer.json, the chat template and the named tokens of {folder}, since "
                f"transformers refuses its tokenizer's settings ({type(error).__name__}: {error})"
            )
            tokenizer = _without_settings(backend, settings)
    return tokenizer, backend


def _read_definition(path: pathlib.Path) -> tuple[dict[str, Any], tokenizers.Tokenizer]:
    stored = files.read_json(path)
    try:
        definition = tokenizer_format.as_format_1(stored) | {"truncation": None, "padding": None}
        return definition, tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise CommandError(f"cannot load {path}: {error}") from None


@contextlib.contextmanager
def _clean_copy(folder: pathlib.Path, replaced: dict[str, Any]) -> Iterator[pathlib.Path]:
    """A temporary folder with the tokenizer's files, and `replaced` as JSON in the place of some.

    transformers reads only folders, and refuses a byte-order mark or takes it for text. The copy has none,
    and it has no Python file either.
    """
    contents = {
        path.relative_to(folder).as_posix(): path.read_bytes().removeprefix(codecs.BOM_UTF8)
        for pattern in files.TOKENIZER
        for path in folder.glob(pattern)
        if path.is_file()
    }
    contents |= {name: json.dumps(value).encode() for name, value in replaced.items()}
    with contextlib.ExitStack() as stack:
        try:
            copy = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxops-")))
            for name, content in contents.items():
                (copy / name).parent.mkdir(exist_ok=True)
                (copy / name).write_bytes(content)
        except OSError as error:
            raise CommandError(
                f"cannot write a temporary copy of the tokenizer: {error.strerror}; TMPDIR can name a folder "
                "with room for it"
            ) from None
        yield copy


def _of_class(declared: str, copy: pathlib.Path, family: str, backend: tokenizers.Tokenizer) -> Any | None:
    """The tokenizer for the declared class. None if it fails, or is of another kind than `backend`.

    A class such as `LlamaTokenizer` takes only the vocabulary from tokenizer.json, and builds its own steps
    around it. Around another kind of vocabulary, those drop text without an error.
    """
    # With the config given, transformers does not read config.json, which its classes may refuse.
    config = transformers.AutoConfig.for_model(family, tokenizer_class=declared)
    with contextlib.suppress(Exception):  # A class may need a package or a file that is not there.
        tokenizer = transformers.AutoTokenizer.from_pretrained(copy, config=config, **_LOCAL_ONLY)
        if type(tokenizer.backend_tokenizer.model) is type(backend.model):
            return tokenizer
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
