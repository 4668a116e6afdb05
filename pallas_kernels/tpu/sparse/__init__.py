"""The TPU kernels of sparse attention and the indexer's losses.

- One grid step owns a query. A *slot* is a place in its list of keys, and a *tile* the slots of one trip.
- A slot's *mark* is its token's place in its page, or -1 if it is empty.
- Keys are *resident* if their whole sequence, or a *window* of it, stays in vector memory.

    resident_rows:  vector memory --a load and a store for each slot--\\
                                                                       >--> a tile --> q·k, softmax, weights·v
    fetched_rows:   HBM -------------a DMA for each slot or piece-----/
"""
