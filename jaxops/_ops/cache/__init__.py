"""The operators that write a KV cache and read it back.

Pages are those of Kwon et al., "Efficient Memory Management for Large Language Model Serving with
PagedAttention" (arXiv:2309.06180).
"""
