"""The base classes of all generated functions, and the task that a kernel is given."""

import contextlib
import contextvars
import dataclasses
import typing
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax.typing import DTypeLike

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.lang import Buffer, Int, Variable
from jaxcompact._core.types import ceil_div, round_up
from jaxcompact._operators.program import Program, Step

FIELD_BYTES = 8  # A record's fields are int64.

# Every subclass of `Routine`, by class name. `Routine.__init_subclass__` fills this in.
ROUTINES: dict[str, type["Routine"]] = {}


class Processor(NamedTuple):
    register_bytes: int
    has_vbmi2: bool = False  # whether it has AVX-512 VBMI2, which can compress lanes of bytes


Link = Callable[["Routine"], int]  # a function that compiles a callee and returns its address
_target: contextvars.ContextVar[tuple[Processor, Link]] = contextvars.ContextVar("target")


def processor() -> Processor:
    """The processor that code is being emitted for."""
    return _target.get()[0]


@dataclasses.dataclass(frozen=True)
class Routine:
    """Describes a native function. A subclass's fields are all that its code depends on.

    The subclass defines `emit`, whose parameters are annotated as `Int` or `Buffer`.
    """

    emit: ClassVar[Callable[..., None]]

    def __init_subclass__(cls) -> None:
        ROUTINES[cls.__name__] = cls

    @property
    def is_hot(self) -> bool:
        """Whether LLVM's optimisations are worth their time."""
        return True

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def call(self, *arguments: lang.IntLike | Buffer) -> Int:
        """Emits a call of this routine, which is built once for all its callers."""
        return lang.call(_target.get()[1](self), *arguments)

    def define(self, module: Any, name: str, target: Processor, link: Link) -> int:
        """Adds the function to an LLVM module, and returns the bytes of scratch that it needs."""
        token = _target.set((target, link))
        try:
            return self._define(module, name)
        finally:
            _target.reset(token)

    def _define(self, module: Any, name: str) -> int:
        hints = typing.get_type_hints(self.emit)
        parameters = [kind for parameter, kind in hints.items() if parameter != "return"]
        with lang.function(module, name, parameters, self.is_hot) as arguments:
            self.emit(*arguments)
        return 0


@dataclasses.dataclass(frozen=True)
class Kernel(Routine):
    """A routine that a `Launch` runs on XLA's threads. The subclass defines `emit(self, task)`."""

    @property
    def name(self) -> str:
        """What a profile calls a launch of this kernel: its class's name, in snake case."""
        letters = type(self).__name__.removesuffix("Kernel")
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in letters).lstrip("_")

    def _define(self, module: Any, name: str) -> int:
        with lang.function(module, name, (Buffer, Buffer, Int, Int, Buffer)) as arguments:
            self.emit(task := Task(*arguments))
        return task.scratch_bytes


class RowShare(NamedTuple):
    """The work items of a task that lie within one row, counted from the row's start."""

    row: Int
    start: Int
    stop: Int


class Task:
    """One thread's share of a launch: the work items from `start` to `stop`, and the records."""

    def __init__(
        self, records: Buffer, buffers: Buffer, start: Int, stop: Int, scratch: Buffer
    ) -> None:
        self.records, self.start, self.stop = lang.RecordReader(records, buffers), start, stop
        self._scratch, self.scratch_bytes = scratch, 0

    def read(self, kind: type[lang.SomeRecord]) -> lang.SomeRecord:
        """The next record, in the order in which the launch was given them."""
        return self.records.read(kind)

    def read_constants(self, program: Program) -> lang.Emitter:
        """Call it before `read`, for each of the kernel's programs in the order of its fields."""
        constants = {
            number: self.records.skip(fields_for(step)).view(step.dtype).load_broadcast(0, 1)
            for number, step in program.numbered_steps.items()
            if step.primitive is None and not step.constant
        }
        return lang.Emitter(program, constants)

    def scratch(self, count: int, dtype: DTypeLike) -> Buffer:
        """Room for `count` elements that only this thread uses. It starts at a cache line."""
        room = self._scratch[self.scratch_bytes :].view(dtype)
        self.scratch_bytes += round_up(count * np.dtype(dtype).itemsize, lang.CACHE_LINE)
        return room

    @contextlib.contextmanager
    def for_each_row(self, row_length: Int) -> Iterator[RowShare]:
        """A loop for work items that are the entries of a matrix, in row-major order."""
        row = Variable(self.start // row_length)
        start = Variable(self.start - row * row_length)
        with lang.while_(lambda: row * row_length + start < self.stop):
            stop = lang.minimum(self.stop - row * row_length, row_length)
            yield RowShare(row.now(), start.now(), stop)
            row += 1
            start.set(0)


def fields_for(constant: Step) -> int:
    return ceil_div(constant.dtype.itemsize, FIELD_BYTES)
