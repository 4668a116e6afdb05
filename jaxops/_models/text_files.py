"""Turns the bytes of a prompt, a training text or a model's settings into text."""

import codecs
import json
import re
import sys

from jaxops._models.errors import CommandError


def read_start(path: str, name: str, size: int) -> bytes:
    """Up to `size` bytes of a file, a pipe or standard input (`-`). Errors call it `name`."""
    try:
        if path == "-":
            return sys.stdin.buffer.read(size) if sys.stdin else b""
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None


def decode(content: bytes, name: str, is_whole: bool = True) -> str:
    """UTF-8, UTF-16 or UTF-32, with plain line ends. What is not whole may end inside a character."""
    try:
        text = codecs.getincrementaldecoder(json.detect_encoding(content))().decode(content, final=is_whole)
    except UnicodeDecodeError as error:
        raise CommandError(
            f"{name} is not text in UTF-8 or UTF-16 ({error.reason} near byte {error.start}); "
            "if it is text, save it as UTF-8"
        ) from None
    if "\0" in text:
        raise CommandError(f"{name} is not text: it holds NUL; if it is text, save it as UTF-8")
    return re.sub(r"\r\r?\n|\r", "\n", text)
