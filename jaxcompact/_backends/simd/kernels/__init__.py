"""The kernels. Each writes one task's units of one result.

A vector is stored whole, even if only some of its lanes are valid. The spare lanes must stay within
the task's own units, which it overwrites later. Loads must stay within their buffer. Near either
limit a kernel moves one element at a time. These bounds hold whatever the words and counts contain.

define      emits a kernel's function, from tile_count, block_scan, scatter or expand
short_rows  has leaner loops for scatter and expand
elements    copies and pads one element at a time, and lanes moves a vector of them
task        walks a task's rows, and mask_rows reads their packed masks
"""
