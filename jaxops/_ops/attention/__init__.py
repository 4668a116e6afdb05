"""Dense attention over a paged KV cache."""
