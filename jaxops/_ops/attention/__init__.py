"""Dense attention over a paged KV cache.

It is PagedAttention (Kwon et al., arXiv:2309.06180), computed with the online softmax of FlashAttention
(Dao et al., arXiv:2205.14135).
"""
