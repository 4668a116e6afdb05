"""`dot_product_attention`: the call that JAX and Flax make, on `range_attention` wherever that can run it."""
