"""What a backend is asked, and what it answers.

It is asked about one call of one step, and answers with a plan or with the reason why it has none.
While it plans, the call holds array types in place of arrays, those of one device's shard. The plan
is then run on the same call with arrays in it. Leading axes are a batch.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxcompact._core.groups import GroupResult
from jaxcompact._core.masks import TILE, Column, Counted, Flags
from jaxcompact._core.operators import Operator
from jaxcompact._core.outline import evaluate_outline
from jaxcompact._core.scanning import Direction, scan_by_tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    algorithm: str = "auto"  # one of the backend's `algorithms`
    tile: int = TILE  # the number of flags that each count covers


@dataclasses.dataclass(frozen=True)
class TileCount(Call):
    """Gives the words, and the tiles' counts in `dtype`."""

    flags: Flags
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class BlockScan(Call):
    """Gives the `kept` leaves, scanned. Those have one shape, to which the others broadcast.

    The axis is counted from the start.
    """

    operator: Operator
    leaves: Sequence[Array]
    inits: Sequence[Array]  # none, or one position for each leaf
    direction: Direction
    kept: tuple[int, ...] = (0,)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaves[self.kept[0]].shape

    def only_kept(self, leaves: Sequence[Array]) -> list[Array]:
        return [leaves[k] for k in self.kept]


@dataclasses.dataclass(frozen=True)
class ArrayScan(Call):
    """Gives the `kept` leaves' inclusive scan. All leaves have one length along the axis."""

    step: core.Jaxpr  # the operator, for leaves of one position
    closed_over: Sequence[Array]  # its first arguments
    leaves: Sequence[Array]
    direction: Direction
    kept: tuple[int, ...]
    why_not_scalar: str

    def combine(
        self, left: Sequence[Array], right: Sequence[Array], widened: Operator | None = None
    ) -> list[Array]:
        """For any number of positions. `widened` is the step's outline, in the dtypes to use."""
        axis = self.direction.axis
        run = functools.partial(jax.core.eval_jaxpr, self.step, [], *self.closed_over)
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

    @property
    def remark(self) -> str:
        return f"the operator is no plain function of scalars: {self.why_not_scalar}"


@dataclasses.dataclass(frozen=True)
class Move(Call):
    """Gives `size` rows for each column."""

    counted: Counted
    columns: Sequence[Column]
    size: int
    copied_axes: tuple[int, ...] = ()  # the batch axes along which all masks are the same
    # The caller transposes the values and the results. XLA fuses that into a gather, not a kernel.
    is_transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Scatter(Move):
    """A column's rows are the selected ones, and then its fill."""

    with_total: bool = False  # Then the number of set flags follows the columns.


@dataclasses.dataclass(frozen=True)
class Expand(Move):
    """A column's k-th row goes to the k-th set flag, and its fill elsewhere."""


@dataclasses.dataclass(frozen=True)
class Group(Call):
    """Gives the `wanted` results of a stable sort by the keys along the last axis, in `dtype`."""

    keys: Array
    num_groups: int
    dtype: np.dtype
    wanted: tuple[GroupResult, ...]

    def only_wanted(self, **results: Array) -> list[Array]:
        return [results[name] for name in self.wanted]


@dataclasses.dataclass(frozen=True)
class Repeat(Call):
    """Gives `total` numbers along the last axis: 0 as often as the first count says, and so on.

    No count is negative or over `total`, and each row's last is `total`.
    """

    counts: Array
    total: int
    by_scans: Callable[["Repeat"], list[Array]]  # Its scans take their own backend.

    def plan_by_scans(self) -> "Plan[Repeat]":
        return Plan(self.by_scans, ["it takes two scans, and XLA's scatter between them"])


SomeCall = TypeVar("SomeCall", bound=Call)


@dataclasses.dataclass(frozen=True)
class Plan(Generic[SomeCall]):
    """Every choice has been made, so `remarks` can tell `explain` what `run` does."""

    run: Callable[[SomeCall], list[Array]]
    remarks: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a backend has no plan. The portable one steps in, unless an option rules that out."""

    reason: str


class Hazard(Refusal):
    """A kernel would launch, but go wrong. The portable backend steps in, whatever the options."""


class Backend(abc.ABC):
    name: ClassVar[str]  # what `explain` calls it
    merit: ClassVar[str]  # why it is chosen, for `explain`
    platform: ClassVar[str]  # the one that JAX must be lowering for
    hardware: ClassVar[str]  # the same, in words
    has_kernels: ClassVar[bool] = False  # Kernels rest on Pallas, and need to know the device.
    is_simd: ClassVar[bool] = False  # Its code is opt-in, and exists only in this process.
    algorithms: ClassVar[frozenset[str]] = frozenset({"auto", "scan_scatter"})
    # The bytes that an array's address must be a multiple of, by its `Device.platform`.
    alignments: ClassVar[Mapping[str, int]] = {}

    def check_installed(self) -> None:
        """Raises an error that names the extra, if it needs one that is missing."""
        return None

    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        """Why it can't run on these, or None. `insisted` says that the user asked for kernels."""
        return None

    def plan(self, call: Call) -> Plan[Any] | Refusal:
        match call:
            case TileCount():
                return self.plan_tile_count(call)
            case BlockScan():
                return self.plan_block_scan(call)
            case ArrayScan():
                return self.plan_array_scan(call)
            case Group():
                return self.plan_group(call)
            case Repeat():
                return self.plan_repeat(call)
            case Scatter(columns=[]):
                return Plan(_only_the_total, ["it only reads the total"])
            case Scatter():
                return self.plan_scatter(call)
        assert isinstance(call, Expand)
        return self.plan_expand(call)

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan] | Refusal:
        return Refusal(call.remark)

    def plan_group(self, call: Group) -> Plan[Group] | Refusal:
        return Refusal(f"the {self.name} backend has no counting sort")

    def plan_repeat(self, call: Repeat) -> Plan[Repeat] | Refusal:
        return Refusal(f"the {self.name} backend can't repeat")

    @abc.abstractmethod
    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal: ...

    @abc.abstractmethod
    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal: ...

    @abc.abstractmethod
    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal: ...

    @abc.abstractmethod
    def plan_expand(self, call: Expand) -> Plan[Expand] | Refusal: ...


def _only_the_total(call: Scatter) -> list[Array]:
    return [call.counted.total]
