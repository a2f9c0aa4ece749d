"""Describes a kernel as plain JSON, from which any process can build it.

A description travels with each compiled program, so it may come from anywhere. Reading one yields
only numbers within bounds, and names from the kernels' own lists.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Container
from typing import Any

from jax import lax

from jaxcompact._backends.simd.catalogue import (
    CHUNKS,
    LANES,
    VECTOR_WIDTHS,
    AnyKernel,
    ElementType,
    Kernel,
    KernelKind,
    Mover,
    ScanPass,
    SegmentPass,
)
from jaxcompact._backends.simd.support import STEPS
from jaxcompact._operators.program import Program, Step
from jaxcompact._operators.unrolling import MOST_COMPONENTS

_DTYPES = {dtype.name: dtype for dtype in STEPS}
_STEP_NAMES = frozenset({"constant"}).union(*STEPS.values())
_INDICES = range(1 << 20)  # of a program's values
_EXPONENTS = range(-(1 << 63), 1 << 63)
_WIDEST_ELEMENT = MOST_COMPONENTS * max(dtype.itemsize for dtype in STEPS)

Reader = Callable[[Any], Any]


@functools.lru_cache(maxsize=256)
def describe(kernel: AnyKernel) -> str:
    """One line of text. Equal kernels get equal text."""
    return json.dumps([type(kernel).__name__, *kernel], default=_as_plain, separators=(",", ":"))


def read_description(text: str) -> AnyKernel:
    """The inverse of `describe`. Any other text raises an error."""
    name, *fields = json.loads(text)
    kind, readers = _KINDS[name]
    return kind(*(read(x) for read, x in zip(readers, fields, strict=True)))


def id_of(description: str) -> int:
    """A program names a kernel by this. An address would defeat JAX's compilation cache."""
    return int.from_bytes(hashlib.blake2b(description.encode(), digest_size=7).digest())


def _as_plain(x: Any) -> Any:
    match x:
        case Program():
            return x.arguments, x.steps, x.results
        case Step():
            return x.name, x.dtype, x.inputs, int(dict(x.params).get("y", 2)), x.constant.hex()
    return x.name  # of a dtype or a kind of kernel


def _one_of(allowed: Container[Any]) -> Reader:
    def read(x: Any) -> Any:
        if not (isinstance(x, int | str | None) and x in allowed):
            raise ValueError(f"a kernel's description has the unexpected value {x!r}")
        return x

    return read


def _integer_in(allowed: range) -> Reader:
    """`in` would search the whole range for a value that is no integer."""
    return lambda x: _one_of(allowed)(int.__index__(x))


def _each(read: Reader) -> Reader:
    return lambda entries: tuple(map(read, entries))


_flag, _lanes, _dtype = _one_of((False, True)), _one_of(LANES), _DTYPES.__getitem__
_indices = _each(_integer_in(_INDICES))


def _step(fields: Any) -> Step:
    name, dtype, inputs, exponent, constant = fields
    step = Step(_dtype(dtype), inputs=_indices(inputs), constant=bytes.fromhex(constant))
    if _one_of(_STEP_NAMES)(name) == "constant":
        return step
    params = (("y", _integer_in(_EXPONENTS)(exponent)),)  # Only integer_pow reads it.
    return dataclasses.replace(step, primitive=getattr(lax, f"{name}_p"), params=params)


def _program(fields: Any) -> Program:
    arguments, steps, results = fields
    return Program(_each(_dtype)(arguments), _each(_step)(steps), _indices(results))


def _element_type(fields: Any) -> ElementType:
    dtype, components = fields
    return ElementType(_dtype(dtype), _integer_in(range(1, MOST_COMPONENTS + 1))(components))


# For each kind of kernel, the reader of each of its fields.
_READERS: dict[type, list[Reader]] = {
    Kernel: [
        KernelKind.__getitem__,
        _one_of((None, *VECTOR_WIDTHS)),
        _one_of((None, *CHUNKS)),
        lambda test: None if test is None else _program(test),
    ],
    Mover: [_integer_in(range(1, _WIDEST_ELEMENT + 1)), _lanes, _flag, _flag],
    ScanPass: [_program, _each(_element_type), _indices, _indices, _lanes, *[_flag] * 5],
    SegmentPass: [_program, _program, _dtype, _lanes, _flag, _flag],
}
_KINDS = {kind.__name__: (kind, readers) for kind, readers in _READERS.items()}
