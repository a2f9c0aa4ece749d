"""Emits the FFI call that runs the kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh
from jax.typing import DTypeLike

from jaxcompact._backends.simd.descriptions import describe, id_of, without_constants
from jaxcompact._backends.simd.kernel import Kernel
from jaxcompact._backends.simd.lang import Record
from jaxcompact._backends.simd.loading import library_with
from jaxcompact._backends.simd.protocol import KernelHeader, LaunchHeader
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.jax_compat import ShapedArray, core, mlir, xla
from jaxcompact._core.types import ceil_div


def nbytes(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


class Launch:
    """Collects the buffers and the kernels of one FFI call."""

    def __init__(self, tuning: SimdTuning, only_if: Array | None = None) -> None:
        """If the boolean `only_if` is false, the call leaves its results' buffers untouched."""
        self.tuning = tuning
        self._condition = [] if only_if is None else [only_if]
        self._aliases: dict[int, int] = {}
        self._operands: list[Array] = []
        self._results: list[jax.ShapeDtypeStruct] = []
        self._kernels: list[Kernel] = []
        self._records: list[int] = []

    def operand(self, x: Array) -> int:
        """Returns the buffer's number, for a record."""
        self._operands.append(x)
        return len(self._operands) - 1

    def result(self, shape: Sequence[int], dtype: DTypeLike) -> int:
        """Returns the buffer's number, for a record. The buffer starts uninitialised."""
        self._results.append(jax.ShapeDtypeStruct(shape, dtype))
        return -len(self._results)

    def result_in_place_of(self, x: Array) -> int:
        """A result that starts as `x`, in the same buffer."""
        self._aliases[self.operand(x)] = len(self._results)
        return self.result(x.shape, x.dtype)

    @property
    def traffic(self) -> int:
        """The bytes of all operands and results so far."""
        return sum(map(nbytes, [*self._operands, *self._results]))

    def add_kernel(self, kernel: Kernel, *records: Record) -> None:
        kernel, constants = without_constants(kernel)
        fields = [*constants, *(field for record in records for field in record.flattened())]
        header = KernelHeader(kernel=id_of(describe(kernel)), fields=len(fields))
        self._kernels.append(kernel)
        self._records += [*header.flattened(), *fields]

    def tasks(self, rows: int, cost: int | None = None) -> int:
        """How many tasks the work deserves. `cost` is in bytes moved, by default `traffic`."""
        cost = (self.traffic if cost is None else cost) + rows * self.tuning.row_cost_bytes
        is_shared = cost >= self.tuning.least_shared_bytes
        return ceil_div(cost, self.tuning.task_bytes) if is_shared else 1

    def run(
        self, rows: int, row_items: int = 1, cost: int | None = None, splits_rows: bool = True
    ) -> list[Array]:
        """Runs the kernels on `rows * row_items` work items, and returns the results in order."""
        tasks = self.tasks(rows, cost)
        if tasks <= rows or not splits_rows:  # Keep rows whole, which is fastest for short rows.
            return self.run_in_tasks(rows * row_items, ceil_div(rows, tasks) * row_items)
        return self.run_in_tasks(rows * row_items, ceil_div(rows * row_items, tasks))

    def run_in_tasks(self, items: int, items_per_task: int) -> list[Array]:
        library = library_with(self._kernels, self.tuning.cpu)
        least = self.tuning.least_huge_page_bytes
        huge = [size if size >= least else 0 for size in map(nbytes, self._results)]
        header = LaunchHeader(
            items=items,
            items_per_task=items_per_task,
            kernels=len(self._kernels),
            is_conditional=len(self._condition),
        )
        # Embed the kernels' descriptions in the program, so that another process can build them.
        kernels = "\n".join(dict.fromkeys(map(describe, self._kernels))).encode()
        records = tuple(map(int, [*header.flattened(), *self._records, *huge]))
        return _primitive_named(self._kernels[0].name).bind(
            *self._operands,
            *self._condition,
            target=library.name,
            result_types=tuple(self._results),
            aliases=tuple(self._aliases.items()),
            kernels=kernels,
            records=records,
        )


@functools.cache
def _primitive_named(name: str) -> core.Primitive:
    """Like `jax.ffi.ffi_call`, whose calls all show as "ffi_call" in a profile.

    XLA names an instruction after the primitive that emitted it, so each name needs a primitive.
    """
    primitive = core.Primitive(f"jaxcompact_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    mlir.register_lowering(primitive, _lower)
    return primitive


def _abstract_eval(
    *_operands: ShapedArray, result_types: Sequence[jax.ShapeDtypeStruct], **_: Any
) -> list[ShapedArray]:
    on_this_shard = NamedSharding(get_abstract_mesh(), PartitionSpec())
    # Build the types directly, since `jax.typeof` would narrow a 64-bit result to 32 bits if the
    # primitive is bound again with x64 off.
    return [ShapedArray(x.shape, x.dtype, sharding=on_this_shard) for x in result_types]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    aliases: Sequence[tuple[int, int]],
    kernels: bytes,
    records: Sequence[int],
    **_: Any,
) -> Any:
    rule = jax.ffi.ffi_lowering(target, operand_output_aliases=dict(aliases))
    return rule(
        ctx,
        *operands,
        kernels=np.frombuffer(kernels, np.uint8),
        records=np.array(records, np.int64),
    )
