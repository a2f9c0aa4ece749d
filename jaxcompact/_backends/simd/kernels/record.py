"""Reads and writes records of int64 fields. A field named `outer` has one for each outer axis."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import jax

from jaxcompact._backends.simd.catalogue import fields_for, is_passed
from jaxcompact._backends.simd.code.scalars import Int, for_, load, room_on_stack, store
from jaxcompact._backends.simd.code.steps import Emitter
from jaxcompact._backends.simd.code.vectors import load_scalar
from jaxcompact._backends.simd.records import FIELD_BYTES, OUTER_AXES
from jaxcompact._operators.program import Program

SomeRecord = TypeVar("SomeRecord", bound=NamedTuple)


class RecordReader:
    """Reads one record after another."""

    def __init__(self, address: Int, buffers: Int) -> None:
        """`buffers` is the address of the first operand's entry in a table of addresses."""
        self._next, self.buffers = address, buffers

    def read(self, kind: type[SomeRecord]) -> SomeRecord:
        outer = lambda: tuple(self._field() for _ in range(OUTER_AXES))
        return kind._make([outer() if name == "outer" else self._field() for name in kind._fields])

    @contextlib.contextmanager
    def each(self, kind: type[SomeRecord]) -> Iterator[SomeRecord]:
        """Loops over the remaining records, which follow a field with their number."""
        with for_(0, load(self._next)) as k:
            address = self._next + FIELD_BYTES + k * _size_of(kind)
            yield RecordReader(address, self.buffers).read(kind)

    def skip(self, kind: type[SomeRecord]) -> Int:
        """Returns the record's address."""
        address, self._next = self._next, self._next + _size_of(kind)
        return address

    def emitter_for(self, program: Program) -> Emitter:
        """Reads the constants that the call passes to the program."""
        constants = {}
        for number, step in program.numbered_steps.items():
            if is_passed(step):
                constants[number] = load_scalar(self._next, step.dtype, lanes=1)
                self._next += fields_for(step) * FIELD_BYTES
        return Emitter(program, constants)

    def address_of(self, buffer: Int) -> Int:
        return load(self.buffers + buffer * FIELD_BYTES)

    def _field(self) -> Int:
        address, self._next = self._next, self._next + FIELD_BYTES
        return load(address)


def room_for(kind: type[SomeRecord]) -> Int:
    return room_on_stack(_size_of(kind))


def write_record(address: Int, record: NamedTuple) -> None:
    for k, field in enumerate(jax.tree.leaves(record)):
        store(address + k * FIELD_BYTES, field)


def _size_of(kind: type[SomeRecord]) -> int:
    return FIELD_BYTES * sum(OUTER_AXES if name == "outer" else 1 for name in kind._fields)
