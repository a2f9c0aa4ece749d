"""The kernels. Each writes one task's units of one result.

A compaction stores a vector whole, even if only some lanes are valid. The others must stay within
the task's own units, which it overwrites later. Loads must stay within their buffer. Near either
limit a kernel moves one element at a time. These bounds hold whatever the words and counts contain.

`define` emits a kernel's function, from `tile_count`, `sum_counts`, `scatter`, `expand`,
`segment_reduce`, or for the public scans `block_scan` and `staging`. `short_rows` has leaner loops
for scatter and expand.

`elements` copies one element at a time, and `lanes` a vector of them. `record` reads a kernel's
arguments, `task` walks a task's rows, and `mask_rows` reads their packed masks.
"""
