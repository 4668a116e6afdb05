"""Removes the entries of JAX's compilation cache that a full disk or a killed run left cut short.

JAX neither replaces nor removes such an entry: every later run warns of it and compiles the program again.
"""

import contextlib
import glob
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from jaxops._core.errors import UnsupportedError
from jaxops._core.jax_internals import is_whole_cache_entry
from jaxops._models import display

_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)"


@contextlib.contextmanager
def removing() -> Iterator[None]:
    """JAX warns of a failed read before it compiles, so the same run stores the program again."""
    show, has_warned = warnings.showwarning, False

    def on_warning(message: Warning | str, *details: Any) -> None:
        nonlocal has_warned
        failure = re.match(_FAILURE, str(message))
        if failure is None:
            return show(message, *details)
        action, program, cause = failure.groups()
        is_mended = _remove_cut_entries(program) and action == "reading"
        if not is_mended and not has_warned:
            has_warned = True
            folder = jax.config.jax_compilation_cache_dir
            display.warn(f"{action} compiled programs in {folder} failed, which costs only time ({cause})")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _FAILURE)
        warnings.showwarning = on_warning  # type: ignore[assignment]
        yield


def _remove_cut_entries(program: str) -> bool:
    """Whether there were any."""
    removed = False
    for path in pathlib.Path(jax.config.jax_compilation_cache_dir).glob(f"{glob.escape(program)}-*-cache"):
        with contextlib.suppress(OSError, UnsupportedError):  # The warning then stands.
            if not is_whole_cache_entry(path.read_bytes()):
                path.unlink()
                removed = True
    return removed
