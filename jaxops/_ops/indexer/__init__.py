"""The indexers, which pick the keys that sparse attention sees.

The lightning indexer is defined in section 2.1 of DeepSeek-V3.2 (arXiv:2512.02556). The indexer of blocks is
MiniMax-M3's.
"""
