"""The TPU kernel of paged attention.

- A *row* is one head of one query, and a *tile* is the rows that one grid step owns.
- A *block* is the keys of one trip of that step's loop, and a *piece* is the part of one that a DMA brings.
- A page of narrow heads is *folded*: one stored row of 128 lanes holds several tokens, its *phases*.

    HBM --DMAs--> buffer n % 2 --> q·k --> mask --> softmax --> weights·v
        --DMAs--> the other buffer: the next block, which may be the next step's first
"""
