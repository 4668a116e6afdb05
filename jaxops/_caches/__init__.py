"""`KVCache` and `PagedKVCache`: the storage of every layer and its bookkeeping, as pytrees.

The two classes check their arguments, and hand a `State` to the functions of this package:

    State
    ├── Step          each sequence's length, and the rows that it has in the current step
    └── Group, ...    storage that gains and loses its room together: the full layers, or the window layers
        ├── PageTable     the pages of each sequence, and the window behind which it gives them back
        │   └── Allocator     which pages are free, and how many entries hold each of the others
        └── Store, ...    the pools of some layers: their keys and values, or the rows of a `with_pool`

A `KVCache` has one group with no table, whose page `b` is the whole buffer of sequence `b`.
"""
