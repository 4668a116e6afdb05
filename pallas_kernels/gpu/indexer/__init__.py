"""The GPU kernels of the lightning indexer."""
