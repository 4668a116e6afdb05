"""Constants of an online softmax."""

import math

import numpy as np

LOG2_E = math.log2(math.e)  # A GPU exponentiates in base 2.
FLOOR = float(np.finfo(np.float32).min)  # Finite, so that `top - new_top` is defined for an empty row.
