"""The GPU kernels that write a KV cache and read it back.

A *pool* is `[layers, pages, heads, rows, lanes]`, and a contiguous cache is a pool with one page for each
sequence. A block is one warpgroup, which hands nothing to another:

    look up the pages --> issue all its 16-byte loads --> scale and mask in registers --> store

Memory is fast only with many loads in flight, so no block stores before it has issued all of its own.
"""
