"""`group_by`, `run_lengths`, `repeat` and `segment_reduce`, built from compactions and scans.

A repeat and a sum of segments are each other's transpose, so `segments.py` has both primitives.
"""
