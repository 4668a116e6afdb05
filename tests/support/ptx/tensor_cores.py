"""The arithmetic of one `mma` or wgmma instruction, after the Hopper model of Microsoft's MMA-Sim.

The products are exact. They and the running sum are aligned to the largest among them and cut after 25 bits,
and their sum is cut to float32. Both cuts round toward zero.
"""

import numpy as np

_ALIGNED_BITS = 25
_BEYOND_FLOAT32 = np.uint64((1 << 29) - 1)  # The bits of a float64's fraction that a float32 lacks.


def multiply_add(a, b, onto):
    """Returns `onto + a @ b`, as float32."""
    terms = np.empty((len(b) + 1, *onto.shape))
    np.multiply(a.T.astype("f8")[:, :, None], b.astype("f8")[:, None, :], out=terms[1:])
    terms[0] = onto
    _, exponent = np.frexp(np.abs(terms).max(0))
    scale = np.ldexp(1.0, _ALIGNED_BITS + 1 - exponent)
    terms *= scale
    total = np.trunc(terms, out=terms).sum(0) / scale
    return (total.view(np.uint64) & ~_BEYOND_FLOAT32).view("f8").astype("f4")
