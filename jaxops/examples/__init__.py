"""A Llama-family decoder on the public API, and the commands that serve it and train its indexer."""
