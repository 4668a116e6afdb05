"""What every layer may import, kernels included: devices, pools, argument records and small shared steps."""
