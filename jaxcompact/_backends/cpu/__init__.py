"""XLA loops and fusions, tuned for the CPU.

The three steps are `tile_count`, `block_scan` and `scatter`. `block_scan` chooses among the forms
in `serial_scan`, `stretch_scan` and `short_scan`. `loops` says when XLA compiles a loop to native
code, and `native` and `probe` ask XLA whether it did. `group` and `repeat` serve those primitives.
"""
