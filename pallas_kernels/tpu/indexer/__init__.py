"""The TPU kernels of the lightning indexer.

- `z` is one head's product of a query and a key, and a *rank* is a score as an int32 with the same order.
- A *slot* is a place in a query's list of selected keys.
- A *window* is as many of a sequence's keys as stay in vector memory, with their part of `dk`.

    forward:    blocks of keys --DMAs--> q·k, ReLU, sum over heads --> ranks in HBM --> top_k
    backward:   a window --> copy a query's rows together --> three products --> add the rows of `dk` in place
"""
