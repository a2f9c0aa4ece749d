"""The kernel that adds up the tiles' counts."""

from jaxcompact._backends.simd.code.control import for_
from jaxcompact._backends.simd.code.integers import Variable
from jaxcompact._backends.simd.kernels.mask_rows import CountRow
from jaxcompact._backends.simd.kernels.task import Task


def sum_counts(task: Task) -> None:
    """Writes the inclusive prefix sums of each row's counts. A unit of the task is a whole row."""
    grid, buffers = task.grid, task.buffers
    with for_(task.start, task.stop) as row:
        counts, ends = (
            CountRow(grid, buffers.source, row),
            CountRow(grid, buffers.result, row),
        )
        total = Variable(0)
        with for_(0, grid.row_tiles) as tile:
            total += counts[tile]
            ends[tile] = total
