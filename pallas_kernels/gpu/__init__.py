"""Kernels for NVIDIA GPUs, on Mosaic GPU."""
