"""The TPU kernels that write a KV cache and read it back."""
