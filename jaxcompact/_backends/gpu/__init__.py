"""Pallas (Mosaic GPU) kernels for NVIDIA GPUs.

`support` says whether they can run, without importing Pallas. `kernels` has the backend's
functions, built in layers: _mlir, _intrinsics and _pointer; _warp and _block; _lookback, _tiles,
_flags and _slices; then the kernels.
"""
