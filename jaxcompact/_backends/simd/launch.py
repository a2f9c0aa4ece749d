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

from jaxcompact._backends.simd.catalogue import (
    AnyKernel,
    describe,
    id_of,
    name_of,
    without_constants,
)
from jaxcompact._backends.simd.loading import library_with
from jaxcompact._backends.simd.records import CallHeader, PartHeader
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.jax_compat import ShapedArray, core, mlir, xla
from jaxcompact._core.types import ceil_div


def nbytes(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def task_units(rows: int, row_units: int, traffic: int, tuning: SimdTuning) -> int:
    """The number of units per task, for a call that reads and writes `traffic` bytes."""
    cost = traffic + rows * tuning.row_cost_bytes
    tasks = 1 if cost < tuning.least_shared_bytes else ceil_div(cost, tuning.task_bytes)
    if tasks <= rows:  # Short rows are fastest when no task splits them.
        return ceil_div(rows, tasks) * row_units
    return ceil_div(rows * row_units, tasks)


class Launch:
    """Collects the buffers and the parts of one FFI call."""

    def __init__(self, tuning: SimdTuning, only_if: Array | None = None) -> None:
        """If the boolean `only_if` is false, the call leaves its results' buffers untouched."""
        self.tuning = tuning
        self._condition = [] if only_if is None else [only_if]
        self._aliases: dict[int, int] = {}
        self._operands: list[Array] = []
        self._results: list[jax.ShapeDtypeStruct] = []
        self._kernels: list[AnyKernel] = []
        self._records: list[int] = []

    def operand(self, x: Array) -> int:
        """Returns the buffer's number, for a record."""
        self._operands.append(x)
        return len(self._operands) - 1

    def result(self, shape: Sequence[int], dtype: DTypeLike) -> int:
        self._results.append(jax.ShapeDtypeStruct(shape, dtype))
        return -len(self._results)

    def result_in_place_of(self, x: Array) -> int:
        """A result that starts as `x`, in the same buffer."""
        self._aliases[self.operand(x)] = len(self._results)
        return self.result(x.shape, x.dtype)

    @property
    def traffic(self) -> int:
        return sum(map(nbytes, [*self._operands, *self._results]))

    def add_part(self, kernel: AnyKernel, *record: Any) -> None:
        kernel, constants = without_constants(kernel)
        fields = [*constants, *jax.tree.leaves(record)]
        self._kernels.append(kernel)
        self._records += [*PartHeader(id_of(describe(kernel)), len(fields)), *fields]

    def run(self, units: int, task_units: int) -> list[Array]:
        library = library_with(self._kernels, self.tuning.cpu)
        least = self.tuning.least_huge_page_bytes
        huge = [size if size >= least else 0 for size in map(nbytes, self._results)]
        header = CallHeader(units, task_units, len(self._kernels), len(self._condition))
        # The descriptions travel with the program, so that another process can build its kernels.
        kernels = "\n".join(dict.fromkeys(map(describe, self._kernels))).encode()
        records = tuple(map(int, [*header, *self._records, *huge]))
        return _primitive_named(name_of(self._kernels[0])).bind(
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
    # `jax.typeof` would narrow a result of 64 bits if the call is bound again with x64 off.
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
