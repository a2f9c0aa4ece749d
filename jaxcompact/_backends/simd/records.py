"""What a call tells the kernels, as one array of int64.

It has a `CallHeader`, then each part's `PartHeader` and record, and last, for each result, its
bytes that are to be on huge pages. A record names operand k as buffer k, and result k as -1 - k.
A record starts with the kernel's constants, if it has any.
A field is an int while the call is described, and an `Int` in a kernel.
"""

from typing import Any, Generic, NamedTuple, TypeVar

Number = TypeVar("Number")

FIELD_BYTES = 8
OUTER_AXES = 3  # the batch axes of a scan that a kernel walks, beside those within a unit


class CallHeader(NamedTuple, Generic[Number]):
    """A task is a range of units, and runs each part's kernel on that range.

    Each unit has bytes of the results to itself, so no two tasks write to the same ones.
    """

    units: Number
    task_units: Number
    parts: Number
    is_conditional: Any = 0  # If 1, nothing runs unless the last operand, a boolean, is true.


class PartHeader(NamedTuple, Generic[Number]):
    kernel: Number  # the kernel's id, which the handler replaces by its address
    fields: Number  # of the record that follows


class Grid(NamedTuple, Generic[Number]):
    """A compaction's record starts with this, and goes on with a `Part` and its `KernelBuffers`.

    A unit is an entry of the result, in row-major order: a tile's count, a slot of scatter or a
    position of expand.
    """

    rows: Number
    row_units: Number
    # The packed masks:
    row_flags: Any = 0  # No flag at this index or beyond is set.
    row_words: Any = 0
    row_tiles: Any = 0
    tile_words: Any = 0
    count_bytes: Any = 0
    mask_stride: Any = 1  # 1, or 0 if all rows share one mask


class Part(NamedTuple, Generic[Number]):
    """The column that one kernel moves."""

    width: Any = 0  # the bytes of an element
    source_length: Any = 0  # the elements in a row of the source
    fill_stride: Any = 0  # 1, or 0 if all rows share one fill


class KernelBuffers(NamedTuple, Generic[Number]):
    """A kernel ignores the ones that it has no use for. Any `RowScalar`s of a predicate follow."""

    source: Number
    result: Number
    words: Any = 0
    ends: Any = 0
    fill: Any = 0
    flags: Any = 0  # the elements that are tested, or else the mask's bytes


class AxisColumn(NamedTuple, Generic[Number]):
    """A column of coordinates, which are `position // stride % length`. These end their record.

    Below 2**31, `x // divisor` is `x * multiplier >> shift`. A multiplier of 0 skips its step.
    """

    result: Number
    fill: Number
    fill_stride: Number
    stride_multiplier: Number
    stride_shift: Number
    length_multiplier: Number
    length_shift: Number
    length: Number


class RowScalar(NamedTuple, Generic[Number]):
    buffer: Number
    row_step: Number  # in bytes, or 0 if all rows share the scalar


class ScanGrid(NamedTuple, Generic[Number]):
    """A scan's record starts with this, and goes on with the `Steps` of each array.

    The slices that go into a vector's lanes are the columns. A unit is a tile of columns, at one
    index of the outer axes.
    """

    first_unit: Number
    units: Number
    length: Number  # the positions in a slice
    block: Number  # the positions that one vector of slices advances before the next has its turn
    columns: Number
    tile: Number  # the columns in a tile, but for the last one, which has all that are left
    tiles: Number
    outer: tuple[Number, ...]
    prefetches: Any = 0  # 1 if the arrays are too large for the L2 cache


class Steps(NamedTuple, Generic[Number]):
    """Where an array's elements lie: the bytes from one index to the next, along each axis."""

    buffer: Number
    offset: Number  # of the first element, in the scan's direction
    position: Number
    column: Number
    outer: tuple[Number, ...]


class RowGrid(NamedTuple, Generic[Number]):
    """The record of a scan inside vectors. The `RowBuffers` of each leaf follow.

    A unit is a piece of a row. Pieces and positions are counted in the scan's direction.
    """

    length: Number
    piece: Number  # the positions in each piece but the last, a multiple of any vector's lanes
    pieces: Number
    has_inits: Number
    slots: Number  # a buffer of zeros with a slot for each unit, unless each row is one piece


class RowBuffers(NamedTuple, Generic[Number]):
    leaf: Number
    init: Number  # one element for each row
    result: Number


class SegmentGrid(NamedTuple, Generic[Number]):
    """The record of a reduction of segments. The `SegmentBuffers` of each leaf follow."""

    matrix_units: Number  # the units in each matrix of the batch
    rows: Number
    columns: Number
    segments: Number
    tile: Number  # the rows in a tile
    tiles: Number
    offsets: Number  # their buffer
    init_rows: Number  # 1, or one for each segment


class SegmentBuffers(NamedTuple, Generic[Number]):
    """The pass over the tiles writes the totals, and has no use for the last two."""

    leaf: Number
    totals: Number
    init: Any = 0
    result: Any = 0


class SortGrid(NamedTuple, Generic[Number]):
    """A sort's record starts with this, and goes on with its `SortBuffers`."""

    rows: Number
    length: Number
    chunks: Number  # in a row
    buckets: Number  # a power of two
    oversampling: Number  # the keys in a row's sample, for each bucket
    offset_bytes: Number
    least_nonzero: Any = 1  # the bits of the least positive float that doesn't count as 0


class SortBuffers(NamedTuple):
    """A pass ignores the ones that it has no use for."""

    keys: Any = 0
    sorted_keys: Any = 0
    indices: Any = 0
    altered: Any = 0  # for each chunk, whether it has a zero or a NaN that must be restored
    splitters: Any = 0
    words: Any = 0  # each chunk's, partitioned into the buckets
    offsets: Any = 0  # of the buckets within each chunk
    spare: Any = 0  # room to sort words in
