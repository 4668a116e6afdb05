"""`jaxops check`: holds every kernel of this device to the reference."""
