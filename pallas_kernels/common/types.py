"""Type aliases that the kernels of both back ends use."""

import jax

Shaped = jax.Array | jax.ShapeDtypeStruct
"""An array, or only its shape and type. `support` is given the latter, and chooses the same tiles from it."""
