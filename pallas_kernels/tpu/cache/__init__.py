"""The TPU kernels that write a KV cache and read it back.

A *pool* is `[layers, pages, heads, rows, lanes]`, and a contiguous cache is a pool with one page for each
sequence. A DMA moves whole *tiles* of 8 rows of 128 lanes, so a write works on aligned *windows* of rows:

    store:  read the windows that are partly new --> merge in vector memory --> write them all back
    load:   pages --the pipeline's DMAs--> scale and mask --> the result's layout
"""
