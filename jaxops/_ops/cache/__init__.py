"""The operators that write a KV cache and read it back."""
