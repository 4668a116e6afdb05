"""The lightning indexer, which picks the keys that sparse attention sees.

It is defined in section 2.1 of DeepSeek-V3.2 (arXiv:2512.02556).
"""
