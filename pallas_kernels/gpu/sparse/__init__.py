"""The GPU kernels of sparse attention and the indexer's losses. The forward loops are in `../flash`.

Terms, beside those of `../flash`:

- A *unit* is the rows that read the same keys: up to 64 heads of one query that share a key head.
- A *list* holds a unit's slots. Few queries would leave the GPU idle, so a list may be cut into *parts*.
- A *piece* is the consecutive keys of a selected block that lie in one page and one tile.
- *Sharers* are neighbouring queries that make up one unit, if each has few heads and selects whole tiles.
  The *owners* of a tile are those among them that selected it.

The backward pass is two launches for each chunk of queries:

    survey:     gather keys --> q·k, dout·v --> the error of `delta`, and a bound on each row of `dk`
    gradient:   warpgroup 0: gather, q·k --weights--> warpgroup 1: dout·v --logits' gradients--> both:
                each one's channels of `dq` in registers, and of `dk` and `dv` as atomic additions
"""
