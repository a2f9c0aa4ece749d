"""What a call tells the kernels: a `Grid`, and then a `Part` for each column.

Every field is an int64. It is an int while the call is described, and an `Int` in a kernel.
"""

from typing import Any, Generic, NamedTuple, TypeVar

Number = TypeVar("Number")

FIELD_BYTES = 8


class Grid(NamedTuple, Generic[Number]):
    """The work, as rows of units that are numbered in row-major order. A task is a range of units.

    A unit is an entry of the result: a tile's count, a slot of scatter or a position of expand.
    So no two tasks write to the same bytes.
    """

    rows: Number
    row_units: Number
    task_units: Number
    parts: Any = 1
    # The packed masks:
    row_flags: Any = 0  # No flag at this index or beyond is set.
    row_words: Any = 0
    row_tiles: Any = 0
    tile_words: Any = 0
    count_bytes: Any = 0
    mask_stride: Any = 1  # 1, or 0 if all rows share one mask


class KernelBuffers(NamedTuple, Generic[Number]):
    """A call names each buffer by its index among the operands and then the results.

    The handler replaces that index by the buffer's address.
    """

    words: Number
    ends: Number
    source: Number
    fill: Number
    result: Number


class Part(NamedTuple, Generic[Number]):
    """One kernel's share of each task."""

    kernel: Number  # the kernel's index in the catalogue, which the handler replaces by its address
    width: Number  # the bytes of an element
    source_length: Number  # the elements in a row of the source
    fill_stride: Number  # 1, or 0 if all rows share one fill
    huge_page_bytes: Number  # the result's size if it is to be on huge pages, or else 0
    buffers: KernelBuffers[Number]


GRID_BYTES = FIELD_BYTES * len(Grid._fields)
BUFFERS_OFFSET = FIELD_BYTES * Part._fields.index("buffers")
PART_BYTES = BUFFERS_OFFSET + FIELD_BYTES * len(KernelBuffers._fields)
