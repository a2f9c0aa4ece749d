"""The kernels. Each writes one task's units of one result, and `define_kernel` emits any of them.

A compaction stores a vector whole, even if only some lanes are valid. The others must stay within
the task's own units, which it overwrites later. Loads must stay within their buffer. Near either
limit a kernel moves one element at a time. These bounds hold whatever the words and counts contain.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from jaxcompact._backends.simd.catalogue import (
    AnyKernel,
    Kernel,
    KernelKind,
    Mover,
    RowScan,
    ScanPass,
    SegmentPass,
    SortPass,
    WordRoutine,
)
from jaxcompact._backends.simd.code import Processor
from jaxcompact._backends.simd.code.scalars import Int, Scratch, function
from jaxcompact._backends.simd.kernels.block_scan import BlockScanKernel
from jaxcompact._backends.simd.kernels.coordinates import ScatterCoordinates
from jaxcompact._backends.simd.kernels.elements import Elements
from jaxcompact._backends.simd.kernels.expand import expand
from jaxcompact._backends.simd.kernels.quicksort import Words, run_routine
from jaxcompact._backends.simd.kernels.record import RecordReader
from jaxcompact._backends.simd.kernels.row_scan import RowScanKernel
from jaxcompact._backends.simd.kernels.scatter import ScatterIndices, ScatterValues
from jaxcompact._backends.simd.kernels.segment_reduce import SegmentKernel
from jaxcompact._backends.simd.kernels.sort import SortKernel
from jaxcompact._backends.simd.kernels.streams import MoverArguments, run_mover
from jaxcompact._backends.simd.kernels.task import Task
from jaxcompact._backends.simd.kernels.tile_count import FlagPacker, sum_counts, tile_count
from jaxcompact._backends.simd.records import Grid, KernelBuffers, Part


class Definition(NamedTuple):
    module: ir.Module
    scratch_bytes: int = 0


def define_kernel(
    kernel: AnyKernel, processor: Processor, link: Callable[[Any], int], name: str = "kernel"
) -> Definition:
    """`link` returns the address of a mover or a routine that the kernel calls.

    Any other kernel receives the addresses of its record and of the buffers' table, the range of
    units to write, and the address of its scratch memory.
    """
    module, register_bytes = ir.Module(), processor.register_bytes
    if isinstance(kernel, Mover):
        is_hot = kernel.lanes > 1  # With one lane it copies only carries, once for each slice.
        with function(module, name, len(MoverArguments._fields), is_hot) as arguments:
            run_mover(kernel, MoverArguments(*arguments), register_bytes)
        return Definition(module)
    if isinstance(kernel, WordRoutine):
        with function(module, name, arguments=5) as arguments:
            run_routine(kernel, Words(kernel.words, register_bytes, link), arguments)
        return Definition(module)
    with function(module, name, arguments=5) as (address, buffers, start, stop, memory):
        record, scratch = RecordReader(address, buffers), Scratch(memory)
        if isinstance(kernel, ScanPass):
            BlockScanKernel(kernel, record, scratch, link).run(start, stop)
        elif isinstance(kernel, RowScan):
            RowScanKernel(kernel, record, register_bytes).run(start, stop)
        elif isinstance(kernel, SegmentPass):
            SegmentKernel(kernel, record).run(start, stop)
        elif isinstance(kernel, SortPass):
            words = Words(kernel.words, register_bytes, link)
            SortKernel(kernel, record, scratch, words).run(start, stop)
        else:
            _compact(kernel, record, start, stop, processor)
    return Definition(module, scratch.size)


def _compact(
    kernel: Kernel, record: RecordReader, start: Int, stop: Int, processor: Processor
) -> None:
    test = record.emitter_for(kernel.test) if kernel.test else None
    grid, part = record.read(Grid), record.read(Part)
    buffers = KernelBuffers(*map(record.address_of, record.read(KernelBuffers)))
    task = Task(grid, part, buffers, start, stop)
    elements = Elements(task, kernel, processor)
    packs = kernel.packs or kernel.kind is KernelKind.TILE_COUNT
    packer: Any = FlagPacker(task, test, record) if packs else None
    match kernel.kind:
        case KernelKind.TILE_COUNT:
            tile_count(task, packer)
        case KernelKind.SUM_COUNTS:
            sum_counts(task)
        case KernelKind.INDICES:
            ScatterIndices(task, elements).run(packer)
        case KernelKind.COORDINATES:
            ScatterCoordinates(task, elements, record).run(packer)
        case KernelKind.SCATTER:
            ScatterValues(task, elements).run(packer)
        case KernelKind.EXPAND:
            expand(task, elements)
