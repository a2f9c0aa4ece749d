"""The scans, whose public functions are in `cumulative`, `associative` and `recurrence`.

Each checks its `arguments` and calls `run_scan`. That reads the operator, turns its constants and
the resets into extra leaves, and calls `unsharded` or `sharded`. Those bind `block_scan` for an
operator on scalars, or else `array_scan`. The two share a `description`, and their `tangents`.
`derivative` holds a block scan's tangents until lowering, so that a CPU can run their transpose as
one `backward_pass`.
"""
