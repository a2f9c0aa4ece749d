"""Writes a routine's description as JSON, from which any process can build it, and reads it back.

The JSON travels with each compiled program, so it may come from anywhere. Reading therefore checks
every field against its type annotation. `Annotated[int, allowed]` lists the values that one may
have, and a plain `int` is a count or an index below 2**20.
"""

import dataclasses
import functools
import hashlib
import json
import types
import typing
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcompact._backends.simd.kernel import FIELD_BYTES, ROUTINES, Kernel, Routine, fields_for
from jaxcompact._backends.simd.support import STEPS
from jaxcompact._operators.program import Program, Step

_DTYPES = {dtype.name: dtype for dtype in (*STEPS, np.dtype(np.float16), np.dtype(jnp.bfloat16))}
_PLAIN_INTEGERS = range(1 << 20)


class _PlainStep(NamedTuple):
    name: Annotated[str, frozenset({"constant"}).union(*STEPS.values())]
    dtype: np.dtype
    inputs: tuple[int, ...]
    exponent: Annotated[int, range(-(1 << 63), 1 << 63)]  # unused unless `name` is integer_pow
    constant_in_hex: str


@functools.lru_cache(maxsize=256)
def describe(routine: Routine) -> str:
    """One line of text. Equal routines get equal text."""
    return json.dumps([type(routine).__name__, routine], default=_as_plain, separators=(",", ":"))


def read_description(text: str) -> Routine:
    """The inverse of `describe`. Any other text raises an error."""
    name, fields = json.loads(text)
    return _read(ROUTINES[name], fields)


def id_of(description: str) -> int:
    """A program names a kernel by this. An address would defeat JAX's compilation cache."""
    return int.from_bytes(hashlib.blake2b(description.encode(), digest_size=7).digest())


def _as_plain(x: Any) -> Any:
    if isinstance(x, np.dtype):
        return x.name
    if isinstance(x, Step):
        exponent = int(dict(x.params).get("y", 2))
        return _PlainStep(x.name, x.dtype, x.inputs, exponent, x.constant.hex())
    # Describe a subclass of `Program` as a plain one, since its extra fields don't affect the code.
    kind = Program if isinstance(x, Program) else type(x)
    return [getattr(x, name) for name in _field_types(kind)]


def _field_types(kind: Any) -> dict[str, Any]:
    """For a dataclass or a named tuple."""
    hints = typing.get_type_hints(kind, include_extras=True)
    names = kind._fields if issubclass(kind, tuple) else [f.name for f in dataclasses.fields(kind)]
    return {name: hints[name] for name in names}


def _read(kind: Any, x: Any) -> Any:
    """Turns a value from JSON into one of the annotated type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # Every union here has the form `T | None`.
        return None if x is None else _read(arguments[0], x)
    if origin is tuple:
        return tuple(_read(arguments[0], entry) for entry in x)
    if origin is Annotated or kind in (bool, int, str):
        plain_type, allowed = arguments or (kind, _PLAIN_INTEGERS if kind is int else [x])
        if type(x) is not plain_type or x not in allowed:
            raise ValueError(f"a kernel's description has {x!r} for a field of type {kind}")
        return x
    if kind is np.dtype:
        return _DTYPES[x]
    if kind is Step:
        name, dtype, inputs, exponent, constant = _read(_PlainStep, x)
        if name == "constant":
            return Step(dtype, constant=bytes.fromhex(constant))
        return Step(dtype, getattr(lax, f"{name}_p"), inputs, (("y", exponent),))
    return kind(*(_read(*pair) for pair in zip(_field_types(kind).values(), x, strict=True)))


@functools.lru_cache(maxsize=256)
def without_constants(kernel: Kernel) -> tuple[Kernel, tuple[int, ...]]:
    """Empties the constants of a kernel's programs, and returns them as fields for its records.

    So operators that differ only in a number share a kernel. `Task.read_constants` reads them.
    """
    fields: list[int] = []

    def emptied(program: Program) -> Program:
        steps = dict(program.numbered_steps)
        for number in _constants_to_pass(program):
            padded = steps[number].constant.ljust(FIELD_BYTES * fields_for(steps[number]), b"\0")
            fields.extend(np.frombuffer(padded, np.int64).tolist())
            steps[number] = dataclasses.replace(steps[number], constant=b"")
        return Program(program.arguments, tuple(steps.values()), program.results)

    values = {name: getattr(kernel, name) for name in _field_types(type(kernel))}
    programs = {name: emptied(x) for name, x in values.items() if isinstance(x, Program)}
    return kernel.replace(**programs), tuple(fields)


def _constants_to_pass(program: Program) -> list[int]:
    """The numbers of all constants but those that LLVM can make use of.

    It folds identities and infinities away, and turns a division by a known integer into a product.
    """
    divisions = (s for s in program.steps if s.name in ("div", "rem") and s.dtype.kind in "iu")
    behind_divisors = program.values_behind(step.inputs[1] for step in divisions)
    return [
        number
        for number, step in program.numbered_steps.items()
        if step.primitive is None and number not in behind_divisors
        if np.isfinite(step.value) and step.value.item() not in (0, 1, -1)
    ]
