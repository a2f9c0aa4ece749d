"""Permutations of lanes: transposes, and those that depend on the data."""

from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike

from jaxcompact._backends.simd.lang.emitting import builder, call_intrinsic, ir
from jaxcompact._backends.simd.lang.memory import constant
from jaxcompact._backends.simd.lang.scalars import Int
from jaxcompact._backends.simd.lang.vectors import Vector, type_suffix

# The most flags in one lookup in a table of permutations, so that its 2**8 rows fit the L1 cache.
MOST_TABLE_FLAGS = 8
# By register size in bytes, a lane dtype that one instruction can permute across the register.
_PERMUTED_DTYPE = {16: np.uint8, 32: np.uint32, 64: np.uint64}


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """Transposes a square, by swapping ever smaller blocks, which any instruction set can do."""
    rows, side = list(rows), len(rows)
    for block in (side >> level for level in range(1, side.bit_length())):
        upper = [side + k - block if k & block else k for k in range(side)]
        for row in (row for row in range(side) if not row & block):
            a, b = rows[row], rows[row + block]
            rows[row] = a.shuffled(upper, b)
            rows[row + block] = a.shuffled([k + block for k in upper], b)
    return rows


def take(x: Vector, lanes: Vector) -> Vector:
    """`x[lanes]`. LLVM's IR has no variable permute, but its code generators spot this pattern."""
    taken = x.value.type(None)
    for lane in map(ir.IntType(32), range(x.lanes)):
        element = builder().extract_element(x.value, builder().extract_element(lanes.value, lane))
        taken = builder().insert_element(taken, element, lane)
    return Vector(taken, x.dtype)


def compress(x: Vector, flags: Vector, others: Vector) -> Vector:
    """The flagged lanes of `x`, and then the remaining lanes of `others`. It needs AVX-512."""
    name = f"llvm.x86.avx512.mask.compress.{type_suffix(x.dtype, x.lanes)}"
    return Vector(call_intrinsic(name, x.value.type, x.value, others.value, flags.value), x.dtype)


def flagged_first(x: Vector, flags: Vector) -> Vector:
    """The lanes of one whole register in another order, with the flagged ones first."""
    if x.lanes > MOST_TABLE_FLAGS:  # Too many lanes for a table, which happens only with AVX-512.
        return compress(x, flags, compress(x, ~flags, x).shuffled(reversed(range(x.lanes))))
    pieces = x.view(_PERMUTED_DTYPE[x.lanes * x.dtype.itemsize])
    table = in_narrower_lanes(set_bits_first(x.lanes), pieces.lanes // x.lanes)
    return take(pieces, table_row(table, flags.bitmask(), pieces.dtype)).view(x.dtype)


def every_mask(flags: int) -> np.ndarray:
    """A table whose row b has the bits of b, lowest first."""
    return (np.arange(1 << flags)[:, None] >> np.arange(flags)) & 1


def set_bits_first(flags: int) -> np.ndarray:
    """A table whose row b has the positions of b's set bits, and then those of the others."""
    return np.argsort(1 - every_mask(flags), axis=1, kind="stable")


def in_narrower_lanes(table: np.ndarray, lanes_per_element: int) -> np.ndarray:
    """Turns permutations of whole elements into permutations of the lanes that make them up."""
    lanes = lanes_per_element * table[:, :, None] + np.arange(lanes_per_element)
    return lanes.reshape(len(table), -1)


def table_row(table: np.ndarray, row: Int, dtype: DTypeLike) -> Vector:
    """The table is stored as signed bytes, so that it takes little of the L1 cache."""
    lanes = table.shape[1]
    return constant(table.astype(np.int8)).load(row * lanes, lanes).astype(dtype)
