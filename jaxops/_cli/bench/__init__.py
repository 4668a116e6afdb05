"""`jaxops bench`: checks each operator on this device, then times it beside its baselines."""
