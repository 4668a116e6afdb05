"""Refuses the calls of the indexer's losses in which it is in doubt what a score stands for."""

from jax import Array

from jaxops._core.sizes import ceil_div


def check_compression(block_size: int, compression: object, q: Array, k: Array) -> None:
    """An indexer of pooled keys takes `compression`, but its loss counts the attention's keys."""
    if (
        block_size > 1
        and isinstance(compression, int)
        and compression == block_size
        and k.shape[1] >= q.shape[1]
    ):
        raise ValueError(
            f"block_size and compression are both {block_size}, but a loss's masks are the attention's, not "
            "the indexer's; leave compression out if k has a key for each token, or else say which keys a "
            "query sees with key_range"
        )


def check_index_keys(index_k: Array, k: Array, block_size: int) -> None:
    """The warm-up needs one row of `index_k`, `[B, rows, size]`, for each block of `k`."""
    rows, keys = index_k.shape[1], k.shape[1]
    if rows in (keys // block_size, ceil_div(keys, block_size)):
        return
    if rows == keys:
        fix = "pool them, or leave block_size out to teach each key's own score"
    elif block_size == 1 and 0 < 2 * rows <= keys + 1:
        fix = "if each is pooled from n keys, pass block_size=n, with the attention's masks"
    else:
        fix = f"expected {keys // block_size}"
    raise ValueError(
        f"index_k has shape {index_k.shape}, which is {rows} rows, but k has {keys} keys and block_size is "
        f"{block_size}; {fix}"
    )
