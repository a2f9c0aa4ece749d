"""The backend interface. A backend answers a call with a plan, or the reason why it has none."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from jax import Array

from jaxcompact._backends.calls import (
    ArrayScan,
    BlockScan,
    Call,
    Expand,
    Group,
    Partition,
    Repeat,
    Scatter,
    SegmentReduce,
    TileCount,
)

SomeCall = TypeVar("SomeCall", bound=Call)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a faster path can't serve a call. The next backend steps in, if the options allow."""

    reason: str
    advice: str = ""  # a sentence on what would help


class NextIsBest(Refusal):
    """The next backend is the fastest path for this call, so `explain` gives no reason."""


class Hazard(Refusal):
    """A kernel would launch, but go wrong. The portable backend steps in, whatever the options."""


@dataclasses.dataclass(frozen=True)
class Plan(Generic[SomeCall]):
    """How a backend will run a call. `run` makes no choices, so `explain` reports what runs."""

    run: Callable[[SomeCall], list[Array]]
    form: str  # a short description of the algorithm, for `explain`
    misses: Sequence[Refusal] = ()  # why the backend's faster forms don't apply


class Switches(NamedTuple):
    """The user's options that enable backends."""

    backend: str
    simd: bool | None


def not_scalar(why: str) -> Refusal:
    advice = "Operators that work element by element are the fastest."
    return Refusal(f"the operator is no plain function of scalars: {why}", advice)


class Backend(abc.ABC):
    name: ClassVar[str]  # as `explain` prints it
    platform: ClassVar[str]  # the platform that JAX must be lowering for
    hardware: ClassVar[str]  # the platform's name in error messages
    algorithms: ClassVar[frozenset[str]] = frozenset({"auto", "scan_scatter"})
    # The alignment in bytes that an array's address needs, keyed by `Device.platform`.
    alignments: ClassVar[Mapping[str, int]] = {}

    def is_enabled(self, switches: Switches) -> bool:
        return switches.backend != "pallas"

    def why_off(self, call: Call, switches: Switches) -> Refusal | None:
        """For `explain`: how to enable the backend, if it would then serve the call faster."""
        return None

    def demand(self, must_load: bool) -> None:
        """Answers `simd=True`. With `must_load`, it may raise an error that names an extra."""
        return None

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, switches: Switches
    ) -> Plan[Any] | Refusal:
        """Plans the call if the backend can run on `devices`, which is None for an export."""
        return self.plan(call)

    def plan(self, call: Call) -> Plan[Any] | Refusal:
        match call:
            case TileCount():
                return self.plan_tile_count(call)
            case BlockScan():
                return self.plan_block_scan(call)
            case ArrayScan():
                return self.plan_array_scan(call)
            case Partition():
                return self.plan_partition(call)
            case Group():
                return self.plan_group(call)
            case Repeat():
                return self.plan_repeat(call)
            case SegmentReduce():
                return self.plan_segment_reduce(call)
            case Scatter(columns=[]):
                return self.plan_total(call)
            case Scatter():
                return self.plan_scatter(call)
        assert isinstance(call, Expand)
        return self.plan_expand(call)

    def plan_total(self, call: Scatter) -> Plan[Scatter] | Refusal:
        """Plans a scatter whose only used result is the number of set flags."""
        return Plan(lambda call: [call.counted.total], "only the total")

    def plan_array_scan(self, call: ArrayScan) -> Plan[ArrayScan] | Refusal:
        return not_scalar(call.why_not_scalar)

    def plan_group(self, call: Group) -> Plan[Group] | Refusal:
        return NextIsBest(f"the {self.name} backend has no counting sort")

    def plan_partition(self, call: Partition) -> Plan[Partition] | Refusal:
        return NextIsBest(f"the {self.name} backend has no partition of its own")

    def plan_repeat(self, call: Repeat) -> Plan[Repeat] | Refusal:
        return NextIsBest(f"the {self.name} backend has no repeat of its own")

    def plan_segment_reduce(self, call: SegmentReduce) -> Plan[SegmentReduce] | Refusal:
        return NextIsBest(f"the {self.name} backend has no reduction of its own")

    @abc.abstractmethod
    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal: ...

    @abc.abstractmethod
    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal: ...

    @abc.abstractmethod
    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal: ...

    @abc.abstractmethod
    def plan_expand(self, call: Expand) -> Plan[Expand] | Refusal: ...
