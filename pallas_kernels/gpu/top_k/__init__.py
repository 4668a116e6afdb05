"""The GPU kernel of exact top-k."""
