"""The functions that select elements, which are in `indices`, `compress` and `values`.

Each checks its arguments, and calls `count_selected` in `selection`, which binds `tile_count` and
block scan. The selection that this returns then binds `scatter`. `exact_size` serves the calls that
have no `size`, and `sharded` those with a sharded mask.
"""
