"""The forward loop of FlashAttention, which every attention family runs on its own keys and masks.

Terms:

- A *warpgroup* is 128 threads. It multiplies 64 *rows* at a time, and a row is one head of one query.
- A *tile* is the keys of one trip of the loop, and a *slot* is a place in it, which may be empty.
- A *stage* is room for one tile in shared memory, and a *ring* is the stages that tiles go round.
- A value of more than 16 bits is multiplied as a sum of 16-bit *terms*: see `lib/operands.py`.
- Keys are *latent* if the values are their first channels.

A family gives a loop its `QueryRows`, which mask and store, and their `KeySource`: see `interfaces.py`.
There are three loops, since the cards and the two ways of fetching really differ:

    portable.py, any card     one warpgroup:  cp.async --> q·k --> softmax --> weights·v

    hopper_tma.py             producer --TMA--> ring --> consumer 0:  q·k     softmax   weights·v
    (whole pages)                                    \\-> consumer 1:  softmax   weights·v     q·k

    hopper_gather.py          gatherer --cp.async--> ring --> scorer: q·k, softmax
    (any rows)                                         \\               | weights
                                                        \\-> two helpers: weights·v, half the channels each

`portable_decode.py` is the first for few rows, with a tile's keys divided among the warps.
`hopper_latent.py` is the third for blocks in a cluster, which share whole tiles by TMA.

`ranges/` runs them for queries that each see a range of paged keys. `../sparse/` runs them on lists.
"""
