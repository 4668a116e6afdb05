"""Settings of the whole process that shorten a command's start. The library itself makes none of them."""

import atexit
import contextlib
import gc
import os
import pathlib
import sys

import jax


def collect_garbage_rarely() -> None:
    """Imports and traces make many objects that live on, and each full collection walks them all."""
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)  # Or the collections at exit take half a second.


def hide_pytorch() -> None:
    """transformers takes seconds to import it if it is installed, and a tokenizer has no use for it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX's own settings name another or turn the cache off."""
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:
        return
    folder = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxops")
    with contextlib.suppress(OSError):
        # Whoever can write a compiled program there can run code as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
