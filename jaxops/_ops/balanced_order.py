"""`balanced_order`: an order of queries in which every device has the same causal work."""

import numpy as np
from numpy.typing import NDArray

from jaxops._dispatch import checks


def balanced_order(length: int, shards: int) -> NDArray[np.int32]:
    """The permutation of `length` positions that gives each of `shards` equal slices the same causal work.

    Slice `i` holds parts `i` and `2 * shards - 1 - i` of `2 * shards`, as in Llama 3 (arXiv:2407.21783).
    Put the queries in this order, `q[:, order]`, and pass it as `q_positions`. The keys keep their own order.

    Args:
        length: The number of queries, a multiple of `shards`. Static.
        shards: The number of devices that divide them. Static.

    Returns:
        A NumPy int32 `[length]`. `np.argsort` of it restores the plain order.

    Examples:
        >>> jaxops.balanced_order(8, 2).tolist()
        [0, 1, 6, 7, 2, 3, 4, 5]
    """
    length = checks.as_static_int("length", length, 0)
    shards = checks.as_static_int("shards", shards, 1)
    if length % shards:
        raise ValueError(f"length is {length}; expected a multiple of shards, which is {shards}")
    early, late = np.split(np.arange(length, dtype=np.int32), [length // shards // 2 * shards])
    return np.concatenate([early.reshape(shards, -1), late.reshape(shards, -1)[::-1]], 1).ravel()
