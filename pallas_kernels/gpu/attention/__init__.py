"""The GPU kernel of paged attention."""
