"""The public functions, by family. Each reads as: check, normalise, choose, call."""
