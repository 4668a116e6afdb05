"""Runs code that knows one device and no mapped axis under `vmap` and on a mesh."""
