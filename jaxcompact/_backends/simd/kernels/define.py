"""Emits the IR function of one of the catalogue's kernels."""

from llvmlite import ir

from jaxcompact._backends.simd.catalogue import Kernel, KernelKind
from jaxcompact._backends.simd.code.control import function
from jaxcompact._backends.simd.kernels.block_scan import sum_counts
from jaxcompact._backends.simd.kernels.elements import Elements
from jaxcompact._backends.simd.kernels.expand import expand
from jaxcompact._backends.simd.kernels.scatter import ScatterIndices, ScatterValues
from jaxcompact._backends.simd.kernels.task import Task, load_grid, load_part
from jaxcompact._backends.simd.kernels.tile_count import tile_count


def define_kernel(kernel: Kernel, register_bytes: int) -> ir.Module:
    """The function receives the addresses of a grid and a part, and the range of units to write."""
    module = ir.Module()
    with function(module, kernel.name, arguments=4) as (grid, part, start, stop):
        task = Task(load_grid(grid), load_part(part), start, stop)
        elements = Elements(task, kernel, register_bytes)
        match kernel.kind:
            case KernelKind.TILE_COUNT:
                tile_count(task)
            case KernelKind.SUM_COUNTS:
                sum_counts(task)
            case KernelKind.INDICES:
                ScatterIndices(task, elements).run()
            case KernelKind.SCATTER:
                ScatterValues(task, elements).run()
            case KernelKind.EXPAND:
                expand(task, elements)
    return module
