"""The TPU kernel of exact top-k."""
