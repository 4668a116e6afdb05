"""Memory-bounded jnp versions of the operators, for every device that no kernel covers."""
