"""The GPU kernels of sparse attention and the indexer's losses."""
