"""`group_by`, `run_lengths`, `repeat` and `segment_reduce`, built from compactions and scans.

The last two are each other's transpose, so their primitives share the file `segments`.
"""
