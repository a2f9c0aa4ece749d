"""The requests to a backend: one class for each primitive, holding its operands and parameters.

While a backend plans, a call holds the types of one device's shards in place of arrays. The plan is
then run on the same call with arrays in it. Leading axes are a batch.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.groups import GroupResult
from jaxcompact._backends.masks import TILE, Column, Counted, Flags
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import core, eval_jaxpr
from jaxcompact._operators.named_scans import NamedScan
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.outline import evaluate_outline
from jaxcompact._operators.tree_scan import scan_by_tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    algorithm: str = "auto"  # one of the backend's `algorithms`
    tile: int = TILE  # the number of flags that each count covers


@dataclasses.dataclass(frozen=True)
class TileCount(Call):
    """Returns the flags packed into words, and each tile's count of set flags in `dtype`."""

    flags: Flags
    dtype: np.dtype
    is_stored: bool = True  # If not, XLA may compute the tested array within its own fusions.


@dataclasses.dataclass(frozen=True)
class BlockScan(Call):
    """Returns the scanned `kept` leaves. They have one shape, to which the other leaves broadcast.

    The axis in `direction` is never negative.
    """

    operator: Operator
    leaves: Sequence[Array]
    inits: Sequence[Array]  # empty, or one array for each leaf, of length 1 along the axis
    direction: Direction
    kept: tuple[int, ...] = (0,)
    # If the leaves are computed from transposed arrays, their axes in the order of those in memory.
    memory_order: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaves[self.kept[0]].shape

    @property
    def sums_tile_counts(self) -> bool:
        """Whether this is the second step of a compaction."""
        return self.operator.named is NamedScan.TILE_COUNTS

    def only_kept(self, leaves: Sequence[Array]) -> list[Array]:
        return [leaves[k] for k in self.kept]


@dataclasses.dataclass(frozen=True)
class ArrayScan(Call):
    """Returns the inclusive scan of the `kept` leaves. All leaves have the same scan length."""

    step: core.Jaxpr  # the operator, traced for leaves of length 1 along the axis
    closed_over: Sequence[Array]  # the values that `step` closes over: its first arguments
    leaves: Sequence[Array]
    direction: Direction
    kept: tuple[int, ...]
    why_not_scalar: str

    def combine(
        self, left: Sequence[Array], right: Sequence[Array], widened: Operator | None = None
    ) -> list[Array]:
        """Applies `step` at each position. `widened` is its outline, in the dtypes to use."""
        axis = self.direction.axis
        run = functools.partial(eval_jaxpr, self.step, [], *self.closed_over)
        if widened is not None:
            run = functools.partial(evaluate_outline, widened, self.closed_over)
        if right[0].shape[axis] == 1:
            return run(*left, *right)

        def at_one_position(*arguments: Array) -> list[Array]:
            results = run(*(jnp.expand_dims(x, axis) for x in arguments))
            return [x.squeeze(axis) for x in results]

        return jax.vmap(at_one_position, axis, axis)(*left, *right)

    def by_tree(self) -> list[Array]:
        results = scan_by_tree(self.combine, self.leaves, [], self.direction)
        return [results[k] for k in self.kept]


@dataclasses.dataclass(frozen=True)
class ColumnCall(Call):
    """A call that moves columns by a mask, and returns `size` rows for each column."""

    counted: Counted
    columns: Sequence[Column]
    size: int
    copied_axes: tuple[int, ...] = ()  # the batch axes along which all masks are the same
    # The caller transposes the values and the results. XLA fuses that into a gather, not a kernel.
    is_transposed: bool = False
    # The values that move are the array that the predicate tests, so one read can serve both.
    moves_tested: bool = False
    # If not, XLA may compute the values within a gather, and then only those that are gathered.
    values_are_stored: bool = True


@dataclasses.dataclass(frozen=True)
class Scatter(ColumnCall):
    """Each result holds the column's selected rows, padded with its fill."""

    with_total: bool = False  # whether to return the number of set flags after the columns


@dataclasses.dataclass(frozen=True)
class Expand(ColumnCall):
    """Each result holds the column's k-th row at the k-th set flag, and its fill elsewhere."""


@dataclasses.dataclass(frozen=True)
class Group(Call):
    """Returns the `wanted` results of a stable sort by the keys along the last axis, in `dtype`."""

    keys: Array
    num_groups: int
    dtype: np.dtype
    wanted: tuple[GroupResult, ...]

    def only_wanted(self, **results: Array) -> list[Array]:
        return [results[name] for name in self.wanted]


@dataclasses.dataclass(frozen=True)
class Partition(Group):
    """A `Group` by booleans, into at least one group."""


@dataclasses.dataclass(frozen=True)
class Repeat(Call):
    """Returns `total` indices along the last axis, in which index i occurs `counts[i]` times.

    No count is negative or over `total`. Each row's last count is `total`, so it fills the rest.
    """

    counts: Array
    total: int


@dataclasses.dataclass(frozen=True)
class SegmentReduce(Call):
    """Returns each leaf with one position for each segment of `axis`. The leaves have one shape.

    The offsets' batch is the first axes of the leaves, and any others before `axis` share them.
    They must still be clamped to the axis, and raised to their running maximum.
    """

    operator: Operator
    leaves: Sequence[Array]
    inits: Sequence[Array]  # one position of each leaf, or one for each segment
    offsets: Array
    axis: int
    inits_are_ones: bool = False  # whether that is known while the call is traced

    @property
    def length(self) -> int:
        return self.leaves[0].shape[self.axis]
