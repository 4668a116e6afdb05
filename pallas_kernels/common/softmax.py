"""Constants of an online softmax."""

import math

import numpy as np

LOG2_E = math.log2(math.e)  # A GPU exponentiates in base 2.
# The least value of a running maximum. It is finite, so that the rescale factor of a row that has seen no
# key is not `exp(-inf + inf)`, which is NaN.
FLOOR = float(np.finfo(np.float32).min)
