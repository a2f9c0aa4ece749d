"""Backends: plain array functions that know nothing of primitives or options.

Each has the same functions, which treat leading axes as a batch and return a list:

    tile_count(flags, *, dtype)        -> [words, counts]
    block_scan(*leaves, *inits, operator, axis, reverse, exclusive) -> the scanned leaves
    scatter(counted, columns, *, size, total) -> each column's selected rows, then its fill
    expand(counted, columns, *, size)         -> each column's rows at the selected positions

With `total`, scatter's last result is the number of set flags.
`layout` describes the arrays that pass between them.
"""
