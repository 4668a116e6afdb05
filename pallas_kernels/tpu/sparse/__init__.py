"""The TPU kernels of sparse attention and the indexer's losses."""
