"""Sparse attention, and the losses that train its indexer.

They are DeepSeek Sparse Attention and its two training stages, from section 2.1 of DeepSeek-V3.2
(arXiv:2512.02556).
"""
