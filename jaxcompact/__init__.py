"""Fast stream compaction for JAX."""

from jaxcompact._explain import explain
from jaxcompact._indices import argwhere, findall, flatnonzero, nonzero
from jaxcompact._options import options

__all__ = ["argwhere", "explain", "findall", "flatnonzero", "nonzero", "options"]
