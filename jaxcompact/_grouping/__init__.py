"""`group_by`, `runs`, `repeat` and `segment_reduce`, which are built from compactions and scans.

The last two are each other's transpose, so their primitives share the file `segments`.
"""
