"""The scans, whose public functions are in `cumulative`, `associative` and `recurrence`.

Each checks its arguments and calls `run_scan`. That reads the operator, makes further leaves of its
constants and of the resets, and goes on to `unsharded` or `sharded`, which bind block scan.
"""
