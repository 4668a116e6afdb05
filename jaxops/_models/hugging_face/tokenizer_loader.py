"""Loads a model's tokenizer with transformers, and never with code that the model brings."""

import codecs
import pathlib
from typing import Any

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import files
from jaxops._models.hugging_face.quiet_transformers import transformers


def load(model: files.Folder) -> Any:
    """What `AutoTokenizer` gives. It knows some models by their name on the hub."""
    folder, stated = model.path, model.config
    # It gets only what chooses the class. Left to read config.json, it would refuse `"eos_token_id": 14.0`.
    choice = {key: stated[key] for key in ("tokenizer_class", "model_name") if key in stated}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder,
            config=transformers.AutoConfig.for_model(
                stated["model_type"], name_or_path=model.model, **choice
            ),
            trust_remote_code=False,
            local_files_only=True,
            mistral_format=False,
        )
    except Exception as error:  # A setting of the wrong type can raise anything.
        _name_an_unreadable_file(folder)
        if "trust_remote_code" in str(error):
            raise CommandError(
                f"the tokenizer in {folder} is code that comes with the model, which is never run; "
                "to use tokenizer.json in its place, remove auto_map from tokenizer_config.json"
            ) from None
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise CommandError(
            f"transformers cannot load the tokenizer in {folder} ({cause}); check its tokenizer.json and "
            "tokenizer_config.json"
        ) from None
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise CommandError(
            f"unsupported tokenizer_class {type(tokenizer).__name__}, which is not built on tokenizers"
        )
    # With no file to read, a class makes up a vocabulary of its special tokens, and drops all text.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise CommandError(f"the model has no tokenizer.json or other vocabulary (looked in {folder})")
    if isinstance(tokenizer.chat_template, str):  # An editor's byte-order mark is no part of a prompt.
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def _name_an_unreadable_file(folder: pathlib.Path) -> None:
    """transformers does not say which file it failed to parse."""
    marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    for path in (path for pattern in files.TOKENIZER + files.VOCABULARY for path in folder.glob(pattern)):
        files.check_readable(path)
        if path.suffix == ".json":
            files.read_json(path)
        if path.read_bytes().startswith(marks):
            raise CommandError(f"transformers cannot read {path}; save it as UTF-8 with no byte-order mark")
