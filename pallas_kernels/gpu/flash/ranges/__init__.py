"""Attention in which each query sees one range of a sequence's pages. `attend.py` is the way in.

Terms:

- A *unit* is a tile of one sequence's rows, which a block attends with one key head.
- A *team* is neighbouring units whose blocks go through the same keys side by side, so that only one of them
  waits for memory. Most teams are one unit.
- A *job* is one team with one key head.
- A *share* is the work of one team of blocks. It is one job, unless `splits.py` cuts the jobs to even it out.
- An *item* is what a share has of one job, and a *part* is an item that is not the whole job.
- A *slot* is a position, counted in pages as they are stored, with their padding.

    XLA: ranges --> small arrays --> blocks: find their share --> a forward loop for each item --> merge
"""
