"""The TPU kernels of the lightning indexer."""
