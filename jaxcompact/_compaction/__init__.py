"""The functions that select elements, which are in `indices`, `compress` and `values`.

Each checks its arguments, and then calls two functions in `selection`: `count_selected`, which
binds `tile_count` and block scan, and `scatter_selected`, which binds `scatter`. `exact_size`
serves the calls that have no `size`, and `sharded` those with a sharded mask.
"""
