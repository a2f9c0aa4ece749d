"""Pallas kernels for a TPU's TensorCore. They have been compiled and interpreted, never run on one.

`support` says whether they can run, without importing Pallas, and `kernels` has the backend's
functions. A TPU scatters slowly, so elements move by shifts instead: `_shifts` has that step, and
`_short_rows` and `_long_rows` the two kernels.
"""
