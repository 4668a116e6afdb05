"""The GPU kernels of the indexers. Warpgroups, tiles, rings and terms are as in `../flash`.

- `z` is one head's product of a query and a key, and a head is *active* for a key if its `z` is above 0.
- A *rank* is a score as an int32 with the same order, which is what the top-k kernel selects from.
- A *slot* is a place in a query's list of selected keys.

    forward:    keys --> ring --> two warpgroups in turn: k·q, ReLU, sum over heads --> ranks --> top_k
    listed:     one warpgroup: gather keys --> k·q, ReLU, sum over heads --> ranks --> top_k
    blocks:     one warpgroup: keys --> ring --> q·k, maximum over a unit of keys --> ranks --> top_k
    backward:   one warpgroup: gather keys --> z --> active --> `dq` and `dweights` in registers
                                                            \\-> rows of `dk`, as atomic additions
"""
