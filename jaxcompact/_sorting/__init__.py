"""Sorting. The public functions are in `sorts` and `unique`, and all bind the one `primitive`.

`single_keys` reduces any call of that to sorts of rows by one key, for the CPU's backends.
"""
