"""Records: the sizes and buffers that a kernel receives at run time, as fields of 64 bits."""

import contextlib
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np

from jaxcompact._backends.simd.lang.control import for_
from jaxcompact._backends.simd.lang.memory import Buffer, on_stack
from jaxcompact._backends.simd.lang.scalars import IntLike

SomeRecord = TypeVar("SomeRecord", bound="Record")


class Record:
    """A subclass annotates each field as an `Int`, a tuple of those, or a `Buffer`.

    A launch fills them by keyword, with ints and with the buffers' numbers. Any left out are 0.
    The kernel reads them as their annotated types, and each buffer as bytes.
    """

    def __init__(self, **fields: Any) -> None:
        if unknown := fields.keys() - _field_types(type(self)):
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        vars(self).update(dict.fromkeys(_field_types(type(self)), 0), **fields)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def flattened(self) -> list[Any]:
        return [x for f in vars(self).values() for x in (f if isinstance(f, tuple) else [f])]

    @classmethod
    def size(cls) -> int:
        """The number of int64 that it takes."""
        return sum(len(typing.get_args(kind)) or 1 for kind in _field_types(cls).values())

    @classmethod
    def on_stack(cls) -> Buffer:
        """Room for a record that generated code passes to another function."""
        return on_stack(cls.size(), np.int64)

    def write(self, memory: Buffer) -> None:
        for k, field in enumerate(self.flattened()):
            if isinstance(field, Buffer):
                memory.view(np.int64).store_pointer(k, field)
            else:
                memory.view(np.int64)[k] = field


_field_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


class RecordReader:
    """Reads one record after another."""

    def __init__(self, memory: Buffer, buffers: Buffer | None = None) -> None:
        """With a table of `buffers`, a `Buffer` field is an index into it, and else a pointer."""
        self._unread, self.buffers = memory.view(np.int64), buffers

    def read(self, kind: type[SomeRecord]) -> SomeRecord:
        return kind(**{name: self._field(each) for name, each in _field_types(kind).items()})

    def skip(self, fields: IntLike) -> Buffer:
        """Returns the skipped fields."""
        skipped, self._unread = self._unread, self._unread[fields:]
        return skipped

    @contextlib.contextmanager
    def for_each(self, kind: type[SomeRecord], count: IntLike) -> Iterator[SomeRecord]:
        """A loop at run time over the next `count` records, which remain unread."""
        with for_(0, count) as k:
            yield RecordReader(self._unread[k * kind.size() :], self.buffers).read(kind)

    def _field(self, kind: Any) -> Any:
        if entries := typing.get_args(kind):
            return tuple(map(self._field, entries))
        field = self.skip(1)
        if kind is not Buffer:
            return field[0]
        if self.buffers is None:
            return field.load_pointer(0)
        return self.buffers.view(np.int64).load_pointer(field[0])
