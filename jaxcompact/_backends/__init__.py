"""Backends: plain array functions that know nothing of primitives or of JAX's transformations.

`calls` says what a backend is asked, and `interface` what it answers. Each folder holds one
backend, whose `backend.py` makes its plans. The other files have what several backends share.
"""
