"""The plain jnp formulas that every other implementation is held to.

They take valid, normalised arguments and may use any amount of memory. Call them through the public
functions, with `implementation="reference"`.
"""
