"""`KVCache` and `PagedKVCache`: the storage of every layer and its bookkeeping, as pytrees.

The two classes check their arguments, and hand a `State` to the functions of this package:

    State
    ├── Step          each sequence's length, and the rows that it has in the current step
    └── Group, ...    storage that gains and loses its room together, such as the full layers
        ├── PageTable     the pages of each sequence, and the window behind which it gives them back
        │   └── Allocator     which pages are free, and how many entries hold each of the others
        └── Store, ...    the pools of some layers: keys and values of one shape, a `with_pool` or a state

Every table counts tokens. A compressed group's page is for `compression` times as many tokens as it has rows,
and a state's page is for a whole sequence. So all are admitted, shared and freed by the same code.

A `KVCache` has one group with no table, whose page `b` is the whole buffer of sequence `b`.
"""
