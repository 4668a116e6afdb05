"""The GPU kernel of exact top-k.

- An *entry* is one value of a row, and its *rank* is an int32 with the same order.
- A *team* is a block's warpgroups, which work on one row, or on one *part* of a long one.

    entries --> histogram of the ranks' top bits --> the bin of the k-th best --> keep those above --> sort
"""
