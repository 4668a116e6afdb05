"""Writes a file that appears whole or not at all, and never in place of another."""

import contextlib
import os
import pathlib
import secrets
from collections.abc import Iterator

from jaxops._models.errors import CommandError


def check(name: str, size: int) -> None:
    """Fails now if `write` would fail later. It tries the write, since permissions tell only a part."""
    with _reporting(name):
        if _is_taken(name):
            raise CommandError(f"{name} exists already, and is never overwritten; choose another name")
        if not os.path.basename(name):
            raise CommandError(f"{name!r} is not the name of a file")
        _write_beside(name, bytes(size)).unlink()


def write(name: str, content: bytes) -> None:
    with _reporting(name):
        spare = _write_beside(name, content)
        try:
            os.link(spare, name)  # Unlike a rename, this fails if the name is taken.
        except OSError:
            if _is_taken(name):
                raise CommandError(f"{name} has appeared meanwhile, so the result is in {spare}") from None
            spare.rename(name)  # The file system has no hard links.
        else:
            spare.unlink()


def _is_taken(name: str) -> bool:
    """Unlike `os.path.lexists`, it raises for a name that cannot exist, such as one that is too long."""
    try:
        os.lstat(name)
    except FileNotFoundError:
        return False
    return True


def _write_beside(name: str, content: bytes) -> pathlib.Path:
    spare = pathlib.Path(name).parent / f"jaxops-{secrets.token_hex(8)}.tmp"
    file = spare.open("xb")
    try:
        with file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        spare.unlink()
        raise
    return spare


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise CommandError(f"cannot write {name}: {reason}") from None
