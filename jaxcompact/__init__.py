"""Fast stream compaction for JAX."""

from jaxcompact._compacted import Compacted
from jaxcompact._compress import compress, extract
from jaxcompact._explain import explain
from jaxcompact._indices import argwhere, findall, flatnonzero, nonzero
from jaxcompact._options import options
from jaxcompact._values import compact, expand

__all__ = [
    "Compacted",
    "argwhere",
    "compact",
    "compress",
    "expand",
    "explain",
    "extract",
    "findall",
    "flatnonzero",
    "nonzero",
    "options",
]
