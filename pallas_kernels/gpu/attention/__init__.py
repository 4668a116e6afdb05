"""The GPU kernel of paged attention. Its loops, its terms and its diagram are in `../flash`."""
