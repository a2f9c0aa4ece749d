"""Names a callback by what it computes, alike in every process.

JAX names one by its address in memory, which is all that the persistent compilation cache sees of
it. The cache would then miss in each new process, or, at a reused address, return another program.
"""

import dataclasses
import hashlib
from typing import Any

from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.source import source_digest


def fingerprint(*values: Any) -> str:
    """A hash of the package's source and `values`, which must be hashable and hold no jaxpr."""
    return hashlib.sha256(f"{source_digest()}{_in_full(values)!r}".encode()).hexdigest()


def _in_full(value: Any) -> Any:
    """Expands a value into its fields, since the `repr` of operators and options omits some."""
    if isinstance(value, tuple | list):
        return type(value).__name__, list(map(_in_full, value))
    if dataclasses.is_dataclass(value):
        return [_in_full(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return (value.shape, value.dtype) if isinstance(value, ShapedArray) else value
