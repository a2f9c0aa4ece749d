"""Stream compaction. The public functions are in `indices`, `compress` and `values`.

Each checks its arguments and calls `selection.count_selected`, which binds the tile count and block
scan primitives. The `Selection` that it returns binds the third primitive, scatter. `exact_size`
handles calls without `size=`, and `sharded` handles sharded masks.
"""
