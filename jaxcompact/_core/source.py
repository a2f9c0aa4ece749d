"""A hash of the package's source, which may change under one version number."""

import functools
import hashlib
import pathlib


@functools.cache
def source_digest() -> str:
    """The hash for cache keys of code that JAX's compilation cache can't see, such as callbacks."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
