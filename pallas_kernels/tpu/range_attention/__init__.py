"""Range attention for TPU, forwards and backwards.

A *row* is one head of one query, and a *tile* is the rows that one grid step owns. The step walks the
*blocks* of keys from the first that any of its rows sees to the last:

    forward:    keys --DMAs--> two buffers --> q·k --> mask --> softmax --> weights·v
    backward:   the same, and each block's sums of `dk` and `dv`:  read --> add --> write back
"""
