"""The kernels that sort, and in `plans.py` the choice between them and XLA.

They sort *packed keys*: signed integers in the order of the keys, joined with each key's index if
that is wanted. No two of those are equal, so a quicksort is stable on them.
"""
