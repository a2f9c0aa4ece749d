"""Races random calls against JAX's best spelling of the same job, in search of cliffs.

jobs          what a drawn call is, and how sizes and shapes are drawn
scans         draws a scan; reductions a segment_reduce, and compactions any other function
surroundings  puts a call inside a larger program
known_cliffs  calls that once lost by far
"""
