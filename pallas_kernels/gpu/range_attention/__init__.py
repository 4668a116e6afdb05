"""Flash attention in which each query sees one range of keys. The forward loops are in `../flash`.

The backward pass is two kernels that mirror each other. Terms, beside those of `../flash`:

- A *side* is the queries with the output's cotangent, or the keys with their values.
- A *pass* keeps 64 rows of one side *resident* in shared memory, and *streams* tiles of the other past them.
- The *factors* of a pair of tiles are the softmax's weights and the logits' gradients.
- A *piece* is the channels of a gradient that one accumulator holds, and a *part* is one warpgroup's pieces.

On Hopper a block is three warpgroups. A portable one is a single consumer, which fetches for itself.

    producer --cp.async--> ring --> consumer 0:  q·k, dout·v --> factors --> its pieces
                                \\-> consumer 1:  the same, for 64 more rows

With wide heads both consumers have the same rows. Each does one of the two products, and they exchange them.
"""
