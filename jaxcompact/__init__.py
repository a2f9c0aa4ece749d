"""Fast stream compaction and prefix scans for JAX."""

from jaxcompact._associative import associative_scan
from jaxcompact._compacted import Compacted
from jaxcompact._compress import compress, extract
from jaxcompact._cumulative import cumlogsumexp, cummax, cummin, cumprod, cumsum
from jaxcompact._explain import explain
from jaxcompact._indices import argwhere, findall, flatnonzero, nonzero
from jaxcompact._options import options
from jaxcompact._values import compact, expand

__all__ = [
    "Compacted",
    "argwhere",
    "associative_scan",
    "compact",
    "compress",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "expand",
    "explain",
    "extract",
    "findall",
    "flatnonzero",
    "nonzero",
    "options",
]
