"""Backends: plain array functions that know nothing of primitives or of JAX's transformations.

`calls` defines the requests to a backend, and `interface` its answers. Each folder holds one
backend, whose `backend.py` makes its plans. The other files hold code that several backends share.
"""
