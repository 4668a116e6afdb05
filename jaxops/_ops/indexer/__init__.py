"""The lightning indexer, which picks the keys that sparse attention sees."""
