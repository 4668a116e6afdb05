"""The one table of calls that the compile check, `jaxops check` and `jaxops bench` are given.

Each family's file has a builder for each operator, which makes a `Call` from sizes, and then its named rows.
`table.py` gathers the families. Importing the table starts no back end and allocates nothing.
"""
