"""The kernels of a compaction, and in `plans.py` the choice between them and XLA.

A kernel stores a vector whole, even if only some lanes are valid. The others must stay within the
task's own work items, which it overwrites later. Loads must stay within their buffer. Near either
limit a kernel moves one element at a time. These bounds hold whatever the words and counts contain.
"""
