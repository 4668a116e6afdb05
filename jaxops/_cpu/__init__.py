"""The CPU kernels: C++ behind `jax.ffi`, for the calls that the memory's bandwidth bounds.

XLA copies a page before it multiplies it, and these read it where it lies. The source is in `native/`. pip
builds it if there is a compiler, and without it every call runs on `xla`.
"""
