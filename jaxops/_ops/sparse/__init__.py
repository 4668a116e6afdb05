"""Sparse attention, and the losses that train its indexer."""
