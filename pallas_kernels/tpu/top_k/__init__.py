"""The TPU kernel of exact top-k.

A *rank* is a value as an int32 with the same order. One grid step owns eight rows, one in each *sublane* of
the vector registers:

    ranks --> bisect for the k-th best --> number the winners --> move each to its slot --> sort
"""
