"""Lists the kernels. They receive all shapes at run time, so no shape is part of one."""

import enum
from typing import NamedTuple

import numpy as np

from jaxcompact._core.lengths import log2
from jaxcompact._operators.program import Program

VECTOR_WIDTHS = (1, 2, 4, 8)  # Elements of these widths in bytes move a vector at a time.
CHUNKS = (2, 4, 8, 16, 32)  # Other widths move as two chunks that may overlap, or else by memcpy.
LANES = (16, 8, 1)  # the slices or columns that a scan or a reduction takes at once
_STAGING_BYTES = 1 << 14  # half of the smallest L1 cache


class KernelKind(enum.Enum):
    TILE_COUNT = "tile_count"
    SUM_COUNTS = "sum_counts"
    INDICES = "indices"
    SCATTER = "scatter"
    EXPAND = "expand"


class Kernel(NamedTuple):
    kind: KernelKind
    width: int | None = None  # the element size in bytes, if the kernel is compiled for just one
    chunk: int | None = None  # or else a chunk's bytes, for elements of over one chunk, up to two
    test: Program | None = None  # the predicate that tile count applies to each element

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


class SegmentPass(NamedTuple):
    """Reduces the segments of a matrix's rows, or else the whole tiles that lie within one."""

    operator: Program  # in the leaves' dtypes, for a few rows
    wide: Program  # the same for a running total, which must not stall
    offset_dtype: np.dtype
    lanes: int  # the columns in a vector; with just 1, a vector holds rows or segments instead
    of_tiles: bool
    is_compensated: bool  # whether it is a sum that carries its rounding error along


AnyKernel = Kernel | Mover | ScanPass | SegmentPass
