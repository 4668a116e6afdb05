"""Keeps the commands' compiled programs between runs. The library itself never turns this on."""

import contextlib
import os
import pathlib

import jax


def use_by_default() -> None:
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
