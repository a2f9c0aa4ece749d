"""Emits the FFI call that runs the kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.simd.catalogue import KERNELS, Kernel
from jaxcompact._backends.simd.records import Grid, KernelBuffers, Part
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.lengths import ceil_div


class Work(NamedTuple):
    """A `Part`, before its kernel and its buffers are replaced by their indices."""

    kernel: Kernel
    # An array for each operand, a type for each result, and None where the kernel needs neither.
    buffers: KernelBuffers[Any]
    width: int = 0
    source_length: int = 0
    fill_stride: int = 0


def nbytes(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def task_units(rows: int, row_units: int, traffic: int, tuning: SimdTuning) -> int:
    """The number of units per task, for a call that reads and writes `traffic` bytes."""
    cost = traffic + rows * tuning.row_cost_bytes
    tasks = 1 if cost < tuning.least_shared_bytes else ceil_div(cost, tuning.task_bytes)
    if tasks <= rows:  # Short rows are fastest when no task splits them.
        return ceil_div(rows, tasks) * row_units
    return ceil_div(rows * row_units, tasks)


def launch(grid: Grid[int], works: Sequence[Work], tuning: SimdTuning) -> list[Array]:
    """Emits one FFI call for all of `works`, and returns the results in their buffers' order."""
    # Imported here, so that the package imports without llvmlite.
    from jaxcompact._backends.simd.runtime.library import library_with

    library = library_with((work.kernel for work in works), tuning.cpu)
    buffers = jax.tree.leaves([work.buffers for work in works])
    is_result = lambda x: isinstance(x, jax.ShapeDtypeStruct)
    operands = [x for x in buffers if not is_result(x)]
    operand_indices, result_indices = itertools.count(), itertools.count(len(operands))

    def next_index(x: Any) -> int:
        return 0 if x is None else next(result_indices if is_result(x) else operand_indices)

    def part(work: Work) -> Part[int]:
        size = nbytes(work.buffers.result)
        huge = size if size >= tuning.least_huge_page_bytes else 0
        indices = KernelBuffers(*map(next_index, work.buffers))
        kernel = KERNELS.index(work.kernel)
        return Part(kernel, work.width, work.source_length, work.fill_stride, huge, indices)

    whole_grid = grid._replace(parts=len(works))
    records = np.array(jax.tree.leaves([whole_grid, *map(part, works)]), np.int64)
    call = jax.ffi.ffi_call(library.name, list(filter(is_result, buffers)))
    return list(call(*operands, records=records))
