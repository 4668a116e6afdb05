"""`KVCache` and `PagedKVCache`: the storage of every layer and its bookkeeping, as pytrees."""
