"""Pallas (Mosaic GPU) kernels for NVIDIA GPUs.

`support` says whether they can run, without importing Pallas. `kernels` has the backend's
functions, built in layers: _intrinsics, _warp, _block, _tiles and _slices, then the
kernels.
"""
