"""What the GPU and TPU kernels share."""
