"""The scans, whose public functions are in `cumulative`, `associative` and `recurrence`.

Each checks its arguments and calls `run_scan`. That reads the operator, turns its constants and the
resets into extra leaves, and calls `unsharded` or `sharded`, which bind the primitives.
"""
