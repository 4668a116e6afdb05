"""Finds a model's files, in a folder or on the Hugging Face hub."""

import dataclasses
import functools
import http
import json
import logging
import os
import pathlib
import sys
import warnings
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from jaxops._models import text_files
from jaxops._models.errors import CommandError

Json = dict[str, Any]
"""A JSON object as a file has it. Whoever reads an entry checks its type."""

TOKENIZER = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
]
VOCABULARY = ["vocab.json", "merges.txt", "tokenizer.model*", "tekken.json", "tiktoken.model"]
"""What transformers reads where there is no tokenizer.json."""
_DESCRIPTION = ["config.json", "generation_config.json", *TOKENIZER]

_LFS_POINTER = b"version https://git-lfs"


class HubUnreachable(CommandError):
    """The hub did not answer, or answered with an error of its own."""


@dataclasses.dataclass(frozen=True)
class Folder:
    """Where a model's files are."""

    path: pathlib.Path
    model: str = ""
    """What `--model` called it: a folder, or a name on the hub."""

    @functools.cached_property
    def config(self) -> Json:
        return read_json(self.path / "config.json")

    def with_files(self, patterns: list[str], quiet: bool = False) -> "Folder":
        """Fetches further files. The hub puts them in another folder if the model has changed meanwhile."""
        path = _fetch(self.model, patterns, quiet)
        return self if path == self.path else Folder(path, self.model)


def fetch_description(model: str) -> Folder:
    """All but the weights, so that a model or a prompt that cannot run is refused before gigabytes come."""
    folder = Folder(_fetch(model, _DESCRIPTION, quiet=True), model)
    if not (folder.path / "tokenizer.json").exists():
        folder = folder.with_files(_DESCRIPTION + VOCABULARY, quiet=True)
    return folder


def _fetch(model: str, patterns: list[str], quiet: bool) -> pathlib.Path:
    """A folder that holds the model's files that match `patterns`."""
    folder = pathlib.Path(os.path.expanduser(model))
    if model and folder.is_dir():
        return folder
    if folder.is_file():
        raise CommandError(f"--model {model} is a file; pass the folder that holds config.json")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # Its retries would bury the one-line error.
    (utils.disable_progress_bars if quiet or not sys.stderr.isatty() else utils.enable_progress_bars)()
    try:
        return _download(model, patterns)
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
    except Exception as error:  # The client lets through the errors of its HTTP library and of the disk.
        raise _why_not_fetched(model, error) from None


def _download(model: str, patterns: list[str]) -> pathlib.Path:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")  # The write that fails says so too.
        return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))


def _why_not_fetched(model: str, error: BaseException) -> CommandError:
    # This error says only that the cache could not stand in. Its cause says why it had to.
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    failure = f"cannot get {model} from the hub at {huggingface_hub.constants.ENDPOINT}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubUnreachable(f"{model} is not in the hub's cache, and HF_HUB_OFFLINE forbids a download")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        answer = f"{failure}: it answered {status} {error.server_message or error.response.reason_phrase}"
        if status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
            return HubUnreachable(
                f"{answer[:300]}; access is denied, so check your token with `hf auth whoami`"
            )
        return HubUnreachable(f"{answer[:300]}; try later, or pass --model FOLDER")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return CommandError(
            f"cannot store {model} in {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}; "
            "HF_HUB_CACHE can name another folder"
        )
    # Anything else, such as a failure of the Xet downloader, has only its own words to name its cause.
    advice = "check the network, or pass" if isinstance(error, utils.httpx.TransportError) else "or pass"
    return HubUnreachable(f"{failure} ({type(error).__name__}: {str(error)[:200]}); {advice} --model FOLDER")


def check_readable(path: str | pathlib.Path) -> None:
    """Names the causes that a parser would report as a damaged file."""
    try:
        with open(path, "rb") as file:
            refuse_lfs_pointer(path, file.read(len(_LFS_POINTER)))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None


def refuse_lfs_pointer(path: str | pathlib.Path, content: bytes) -> None:
    if content.startswith(_LFS_POINTER):
        raise CommandError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")


def read_json(path: pathlib.Path) -> Json:
    if not os.path.lexists(path):
        raise CommandError(f"the model has no {path.name} (looked in {path.parent})")
    check_readable(path)
    try:
        content = json.loads(text_files.decode(path.read_bytes(), str(path)))
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CommandError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content
