"""Pallas kernels, one operator a file, loaded on first use.

Each file has the operator's function, which takes the arguments of its `jaxops.xla` twin and `target`,
and `support(target, ...)`, which says whether the kernel can run a call and whether it should.
"""
