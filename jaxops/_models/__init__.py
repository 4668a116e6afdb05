"""A Llama-family decoder on the public API, and what loads it, serves it and trains its indexer."""
