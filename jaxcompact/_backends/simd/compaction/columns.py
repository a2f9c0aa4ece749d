"""The array that a compaction's kernel moves: its source, its result and its fill value."""

from typing import Annotated, NamedTuple

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction.permutes import TablePermutes
from jaxcompact._backends.simd.lang import Buffer, Int, Variable, Vector

VECTOR_WIDTHS = 1, 2, 4, 8  # Elements of these widths in bytes move a vector at a time.
COPY_WIDTHS = 2, 4, 8, 16, 32  # the sizes in bytes of the fixed copies that move other widths


class ElementSize(NamedTuple):
    """What a kernel's code knows of an element's bytes. With neither field, it calls memcpy."""

    width: Annotated[int, VECTOR_WIDTHS] | None = None
    # An element that can't move in vectors moves as two copies of this many bytes: its start and
    # its end. The copies may overlap, so the element can have any width up to twice this.
    copy_width: Annotated[int, COPY_WIDTHS] | None = None

    @classmethod
    def of(cls, width: int) -> "ElementSize":
        if width in VECTOR_WIDTHS:
            return cls(width)
        return cls(copy_width=next((size for size in COPY_WIDTHS if width <= 2 * size), None))


class ColumnRecord(lang.Record):
    width: Int  # the bytes of an element
    source_length: Int  # the elements in a row of the source
    result_length: Int  # the elements in a row of the result; each element is a work item
    fill_stride: Int  # the stride between rows in `fill`: 1, or 0 if all rows share one fill value
    source: Buffer
    result: Buffer
    fill: Buffer


class ColumnBuffers:
    """Indices into `source` and `result` count elements, across all rows."""

    def __init__(
        self, size: ElementSize, record: ColumnRecord, rows: Int, result_stop: Int
    ) -> None:
        self.size, self.record = size, record
        self.source, self.result, self._fill = (
            x.view(f"uint{8 * size.width}") if size.width else x.view_opaque(record.width)
            for x in (record.source, record.result, record.fill)
        )
        # Loads must stay below the index `source_stop`, and stores below `result_stop`.
        self.source_stop, self.result_stop = rows * record.source_length, result_stop

    @property
    def permutes(self) -> TablePermutes:
        assert self.size.width, "only elements of the VECTOR_WIDTHS move in vectors"
        return TablePermutes(self.size.width)

    def fill(self, row: Int) -> Buffer:
        return self._fill[row * self.record.fill_stride :]

    def fills(self, row: Int) -> Vector:
        return self.fill(row).load(0, lanes=1).broadcast(self.permutes.elements)

    def write(self, to: Int, source: Buffer) -> None:
        """Copies one element."""
        if (size := self.size.copy_width) is None:
            return self.result[to:].copy_from(source)
        for offset in 0, self.record.width - size:
            self.result[to:].view("uint8")[offset:].copy_from(source.view("uint8")[offset:], size)

    def pad(self, start: Int, stop: Int, row: Int) -> None:
        """Writes the row's fill value from `start` to `stop`, and perhaps a little beyond."""
        to, fill = Variable(start), self.fill(row)
        if self.size.width:
            fills = self.fills(row)
            last_start = lang.minimum(stop - 1, self.result_stop - fills.lanes)
            with lang.while_(lambda: to <= last_start):
                self.result.store(to, fills)
                to += fills.lanes
        with lang.for_(to, stop) as index:
            self.write(index, fill)
