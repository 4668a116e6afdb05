"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import logging
import os
import pathlib
import sys
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from jaxops._cli import CommandError

# Fetched apart, so that a model or a prompt that cannot run is refused before gigabytes are downloaded.
DESCRIPTION = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


class HubUnreachable(CommandError):
    pass


def fetch(model: str, patterns: list[str], quiet: bool = False) -> pathlib.Path:
    """A folder that holds the model's files that match `patterns`."""
    folder = pathlib.Path(os.path.expanduser(model))
    if model and folder.is_dir():
        return folder
    if folder.is_file():
        raise CommandError(f"--model {model} is a file; pass the folder that holds config.json")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # Its retries would bury the one-line error.
    (utils.disable_progress_bars if quiet or not sys.stderr.isatty() else utils.enable_progress_bars)()
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except errors.HFValidationError:
        raise CommandError(f"--model {model!r} is neither a folder nor a name on the hub") from None
    except errors.GatedRepoError:
        raise CommandError(
            f"{model} is gated: accept its terms on the hub and log in with `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise CommandError(
            f"--model {model!r} is not a folder, and the hub has no public model of that name"
        ) from None
    except Exception as error:  # Each release of the client raises its HTTP library's own errors.
        reason = error.__cause__ or error
        raise HubUnreachable(
            f"cannot get {model} from the hub at {huggingface_hub.constants.ENDPOINT} "
            f"({type(reason).__name__}: {str(reason)[:120]}); check the network, or pass --model FOLDER"
        ) from None


def read_text(path: pathlib.Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise CommandError(f"the model has no {path.name} (looked in {path.parent})") from None
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot read {path} as UTF-8 text: {error}") from None


def read_json(path: pathlib.Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise CommandError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CommandError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content
