"""The TPU kernel of paged attention."""
