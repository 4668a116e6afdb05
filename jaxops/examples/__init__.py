"""A Llama-family decoder on the public API, and the `jaxops generate` command that serves it."""
