"""How a cause of failure reaches the user of a command."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class CommandError(Exception):
    """A cause that the user can act on. It is printed as one line, with no traceback."""


def printable(text: str) -> str:
    r"""Spells out the characters that a terminal would obey, as in `\x1b`. Tabs and newlines stay."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
