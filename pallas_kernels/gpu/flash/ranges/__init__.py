"""Attention in which each query sees one range of a sequence's pages. `attend.py` is the way in.

A *unit* is a tile of one sequence's rows. Few units would leave the GPU idle, so their keys are split, and an
*item* is one part of one unit. A block is one item with one key head:

    XLA: ranges --> small arrays --> blocks: find their item, run a forward loop --> merge_splits

A *slot* here is a position, counted in pages as they are stored, with their padding.
"""
