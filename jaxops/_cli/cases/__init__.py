"""The calls with which each operator is checked, timed, compiled and tested.

A family's file has a builder for each operator, which makes a `Call` from sizes, and then each operator's
record of `Cases`. `table.py` finds the records, so nothing else lists them. Importing them starts no back
end and allocates nothing.
"""
