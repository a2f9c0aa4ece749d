"""Sorting. The public functions are in `sorts` and `unique`, and all bind `primitive.sort_p`.

`single_keys` lowers that primitive to sorts of rows by one key, which the CPU backends provide.
"""
