"""The kernel that turns the tiles' counts into their inclusive prefix sums."""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Buffer, Int, Variable


class SumCountsRecord(lang.Record):
    row_tiles: Int
    counts: Buffer
    ends: Buffer


@dataclasses.dataclass(frozen=True)
class SumCountsKernel(Kernel):
    """A work item is a whole row."""

    dtype: np.dtype

    def emit(self, task: Task) -> None:
        record = task.read(SumCountsRecord)
        counts, ends = record.counts.view(self.dtype), record.ends.view(self.dtype)
        with lang.for_(task.start, task.stop) as row:
            total = Variable(0)
            with lang.for_(row * record.row_tiles, (row + 1) * record.row_tiles) as tile:
                total += counts[tile]
                ends[tile] = total
