"""The `jaxops` command and its subcommands."""

from jaxops._cli.command import main

__all__ = ["main"]
