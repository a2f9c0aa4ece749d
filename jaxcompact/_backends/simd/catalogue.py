"""The kernels as data, from which any process can build them.

They receive all shapes at run time, so no shape is part of one. Nor are most constants: the call
passes those as the first fields of the kernel's record, and in the kernel's programs such a
constant is a step without bytes. So operators that differ only in a number share a kernel.

A kernel's description in JSON travels with each compiled program, so it may come from anywhere.
Reading one yields only numbers within bounds, and names from the kernels' own lists.
"""

import dataclasses
import enum
import functools
import hashlib
import json
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxcompact._backends.simd.records import FIELD_BYTES
from jaxcompact._backends.simd.support import STEPS
from jaxcompact._core.types import ceil_div, log2
from jaxcompact._operators.program import Program, Step
from jaxcompact._operators.unrolling import MOST_COMPONENTS

VECTOR_WIDTHS = (1, 2, 4, 8)  # Elements of these widths in bytes move a vector at a time.
CHUNKS = (2, 4, 8, 16, 32)  # Other widths move as two chunks that may overlap, or else by memcpy.
LANES = (16, 8, 1)  # the slices or columns that a scan or a reduction takes at once
SHORT_ROW_LANES = (2, 4, 8, 16, 32)  # A row of up to so many keys is sorted in one vector.
_STAGING_BYTES = 1 << 14  # half of the smallest L1 cache
_SORTED_IN_SCRATCH_BYTES = 1 << 18  # half of a small L2 cache

_DTYPES = {dtype.name: dtype for dtype in STEPS}
_STEP_NAMES = frozenset({"constant"}).union(*STEPS.values())
_WORD_TYPES = (4, 1), (8, 1), (8, 2)
_INDICES = range(1 << 20)  # of a program's values
_EXPONENTS = range(-(1 << 63), 1 << 63)
_WIDEST_ELEMENT = MOST_COMPONENTS * max(dtype.itemsize for dtype in STEPS)

Reader = Callable[[Any], Any]


class KernelKind(enum.Enum):
    TILE_COUNT = "tile_count"
    SUM_COUNTS = "sum_counts"
    INDICES = "indices"
    COORDINATES = "coordinates"
    SCATTER = "scatter"
    EXPAND = "expand"


class Kernel(NamedTuple):
    kind: KernelKind
    width: int | None = None  # the element size in bytes, if the kernel is compiled for just one
    chunk: int | None = None  # or else a chunk's bytes, for elements of over one chunk, up to two
    test: Program | None = None  # the predicate that tile count applies to each element
    packs: bool = False  # whether a scatter reads the flags themselves, in place of counted words

    @classmethod
    def moving(cls, kind: KernelKind, width: int) -> "Kernel":
        """The kernel that moves elements of `width` bytes."""
        if width in VECTOR_WIDTHS:
            return cls(kind, width=width)
        return cls(kind, chunk=next((chunk for chunk in CHUNKS if width <= 2 * chunk), None))


class Mover(NamedTuple):
    """Copies a block of a scan's elements between an array and a kernel's own staging area."""

    width: int
    lanes: int
    stages: bool  # whether it copies into the staging area, or else out of it
    has_positions: bool  # If not, the array has one element for each slice, such as a carry.


class ElementType(NamedTuple):
    dtype: np.dtype
    components: int = 1  # Each of these adjacent scalars is a leaf of the operator.

    @property
    def width(self) -> int:
        return self.dtype.itemsize * self.components


class ScanPass(NamedTuple):
    """Scans slices side by side, each from a carry of its own if it has one."""

    operator: Program
    arrays: tuple[ElementType, ...]  # Their scalars are the operator's leaves, in order.
    carried: tuple[int, ...]  # the leaves whose results are computed
    stored: tuple[int, ...]  # the arrays whose results are stored
    lanes: int
    exclusive: bool
    # Each result is the carry combined with the scan of the slice alone, at twice the work.
    applies_carry: bool
    fuses_products: bool  # whether a product and a sum may be rounded only once
    # Whether it stores the carried leaves as they are at each slice's end. If it applies the carry,
    # it stores in their place whether any of the slice's results was infinite or NaN.
    stores_ends: bool = False
    keeps_finite: bool = False  # whether a finite number that is in the results already stays there

    @property
    def dtypes_of_ends(self) -> list[np.dtype]:
        if self.applies_carry:
            return [np.dtype(bool)] if self.stores_ends else []
        return [self.operator.arguments[leaf] for leaf in self.carried if self.stores_ends]

    def leaves_of(self, array: int) -> range:
        first = sum(each.components for each in self.arrays[:array])
        return range(first, first + self.arrays[array].components)

    @property
    def loaded(self) -> list[int]:
        """The arrays that the carried leaves read."""
        count, results = len(self.operator.results), self.operator.results
        behind = self.operator.values_behind(results[leaf] for leaf in self.carried)
        read = {*self.carried, *(k - count for k in behind if k in range(count, 2 * count))}
        return [k for k in range(len(self.arrays)) if not read.isdisjoint(self.leaves_of(k))]

    @property
    def longest_block(self) -> int:
        """The positions that fit in the staging areas."""
        widths = sum(self.arrays[k].width for k in (*self.loaded, *self.stored))
        return max(4, 1 << log2(max(_STAGING_BYTES // (self.lanes * widths), 1)))

    @property
    def most_vectors(self) -> int:
        """The vectors of slices in one unit. The kernel has room for the carries of so many."""
        return 2 * self.lanes + 1


class RowScan(NamedTuple):
    """Scans contiguous rows inside each vector. Every leaf is an array of the same shape."""

    operator: Program
    stored: tuple[int, ...]  # the leaves whose results are stored
    reverse: bool
    exclusive: bool

    @property
    def slot_bytes(self) -> int:
        """What a piece of a row tells the later ones: its progress, its total and its end."""
        return FIELD_BYTES * (1 + 2 * len(self.operator.results))


def is_float_extreme(operator: Program) -> bool:
    """Whether it is just the maximum or the minimum of two floats."""
    steps = [(step.name, step.dtype.kind, sorted(step.inputs)) for step in operator.steps]
    return operator.results == (2,) and steps in ([("max", "f", [0, 1])], [("min", "f", [0, 1])])


class SegmentPass(NamedTuple):
    """Reduces the segments of a matrix's rows, or else the whole tiles that lie within one."""

    operator: Program  # in the leaves' dtypes, for a few rows
    wide: Program  # the same for a running total, which must not stall
    offset_dtype: np.dtype
    lanes: int  # the columns in a vector; with just 1, a vector holds rows or segments instead
    of_tiles: bool
    is_compensated: bool  # whether it is a sum that carries its rounding error along


class WordType(NamedTuple):
    """What a sort compares: signed integers of one or two parts."""

    width: int  # the bytes of a part
    parts: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"int{8 * self.width}")

    @property
    def bytes(self) -> int:
        return self.width * self.parts

    @property
    def most_in_scratch(self) -> int:
        """The most words that a kernel sorts in its scratch memory."""
        return _SORTED_IN_SCRATCH_BYTES // self.bytes


class WordRoutine(NamedTuple):
    """Sorts or partitions words in place, for every pass of a sort that has such words."""

    words: WordType
    partitions: bool


class SortStep(enum.Enum):
    ROWS = "rows"
    SAMPLE = "sample"
    SPLIT = "split"
    BUCKETS = "buckets"
    RESTORE = "restore"


class SortPass(NamedTuple):
    step: SortStep
    key_dtype: np.dtype  # of 32 or 64 bits
    index_dtype: np.dtype | None  # None if no indices are wanted
    stores_keys: bool
    row_lanes: int | None = None  # for rows that are sorted in one vector, its lanes

    @property
    def shares_a_part(self) -> bool:
        """Whether a key and its index are the halves of one integer."""
        return self.index_dtype is not None and self.key_dtype.itemsize == 4

    @property
    def words(self) -> WordType:
        if self.index_dtype is None:
            return WordType(self.key_dtype.itemsize, 1)
        return WordType(8, 1 if self.shares_a_part else 2)

    @property
    def alters_keys(self) -> bool:
        return self.stores_keys and self.key_dtype.kind == "f"


AnyKernel = Kernel | Mover | ScanPass | RowScan | SegmentPass | SortPass | WordRoutine


def name_of(kernel: AnyKernel) -> str:
    """What a profile calls a launch of this kernel."""
    match kernel:
        case Kernel():
            return kernel.kind.value
        case ScanPass():
            return "block_scan" if kernel.stored else "scan_totals"
        case RowScan():
            return "row_scan"
        case SegmentPass():
            return "segment_tiles" if kernel.of_tiles else "segment_reduce"
    assert isinstance(kernel, SortPass), "the other kinds are only called by kernels"
    return f"sort_{kernel.step.value}"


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
        if not (isinstance(x, int | str | tuple | None) and x in allowed):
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
        _flag,
    ],
    Mover: [_integer_in(range(1, _WIDEST_ELEMENT + 1)), _lanes, _flag, _flag],
    ScanPass: [_program, _each(_element_type), _indices, _indices, _lanes, *[_flag] * 5],
    RowScan: [_program, _indices, _flag, _flag],
    SegmentPass: [_program, _program, _dtype, _lanes, _flag, _flag],
    SortPass: [
        SortStep.__getitem__,
        _dtype,
        lambda name: name and _dtype(name),
        _flag,
        _one_of((None, *SHORT_ROW_LANES)),
    ],
    WordRoutine: [lambda words: WordType(*_one_of(_WORD_TYPES)(tuple(words))), _flag],
}
_KINDS = {kind.__name__: (kind, readers) for kind, readers in _READERS.items()}


@functools.lru_cache(maxsize=256)
def without_constants(kernel: AnyKernel) -> tuple[AnyKernel, tuple[int, ...]]:
    """The kernel, and the fields that hold its constants, program by program."""
    fields: list[int] = []

    def emptied(program: Program) -> Program:
        steps = dict(program.numbered_steps)
        for number in _worth_passing(program):
            padded = steps[number].constant.ljust(FIELD_BYTES * fields_for(steps[number]), b"\0")
            fields.extend(np.frombuffer(padded, np.int64).tolist())
            steps[number] = dataclasses.replace(steps[number], constant=b"")
        return Program(program.arguments, tuple(steps.values()), program.results)

    parts: list[Any] = [emptied(x) if isinstance(x, Program) else x for x in kernel]
    return type(kernel)(*parts), tuple(fields)


def is_passed(step: Step) -> bool:
    return step.primitive is None and not step.constant


def fields_for(step: Step) -> int:
    return ceil_div(step.dtype.itemsize, FIELD_BYTES)


def _worth_passing(program: Program) -> list[int]:
    """All but the constants that LLVM makes use of.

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
