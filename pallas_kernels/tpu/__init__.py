"""Kernels for TPUs, on Mosaic."""
