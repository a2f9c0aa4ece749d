"""The functions that select elements, which are in `indices`, `where`, `compress` and `values`.

Each checks its arguments, and then calls two functions in `selection`: `count_selected` (tile
count and block scan) and `scatter_selected`. `exact_size` serves the calls that have no `size`.
"""
