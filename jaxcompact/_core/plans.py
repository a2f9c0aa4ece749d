"""What passes between a primitive and a backend: a call, and in answer a plan or a refusal."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
from jax import Array

# The number of flags in a mask's tile, which one block of GPU threads handles. Half as many flags
# would add memory traffic, and twice as many would lower occupancy.
TILE = 8192

# True while one of our plans is traced or lowered. `install` then leaves the plan's own calls of
# `lax.sort` and the like to JAX. This value is also part of the key of JAX's trace caches.
in_a_plan = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """The description of one call of a primitive. A subclass adds its operands and parameters.

    While a backend plans, a call holds the types of one device's shards in place of arrays. The
    plan is then run on the same call with arrays in it. Leading axes are a batch.
    """

    algorithm: str = "auto"  # the user's `algorithm` option, one of `Backend.algorithms`
    tile: int = TILE  # the number of flags in each tile of a mask

    def portable_plan(self) -> "Plan[Any]":
        """The plan in plain XLA, for any device and shapes. It runs if no backend has a plan."""
        raise NotImplementedError


SomeCall = TypeVar("SomeCall", bound=Call)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a faster path can't serve a call. The next backend is tried, if the options allow."""

    reason: str
    advice: str = ""  # a sentence that tells the user how to get the faster path

    def warn(self, instead: str = "the slower portable path") -> "Refusal":
        message = f"jaxcompact: {self.reason}. Using {instead}. {self.advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self


class NextIsBest(Refusal):
    """The next backend is the fastest path for this call, so `explain` gives no reason."""


class Hazard(Refusal):
    """A kernel would launch, but go wrong. The portable plan runs, whatever the options."""


class LeftToXla(NextIsBest, Hazard):
    """XLA's own operation is the intended path on this hardware, so no option raises for it."""


@dataclasses.dataclass(frozen=True)
class Plan(Generic[SomeCall]):
    """How a backend will run a call. `run` makes no choices, so `explain` reports what runs."""

    run: Callable[[SomeCall], list[Array]]
    form: str  # a short description of the algorithm, for `explain`
    misses: Sequence[Refusal] = ()  # why the backend's faster forms don't apply


class Decomposition(Plan[SomeCall]):
    """A plan that binds other primitives, each of which picks a backend and tells `explain`."""


# A backend's table: for each kind of call that it serves, the function that plans it.
Planners = Mapping[type[Call], Callable[..., Plan[Any] | Refusal]]


class Switches(NamedTuple):
    """The user's options that enable backends."""

    backend: str
    simd: bool | None


class Backend:
    name: ClassVar[str]  # as `explain` prints it
    platform: ClassVar[str]  # the platform that JAX must be lowering for
    hardware: ClassVar[str]  # the platform's name in error messages
    planners: Planners
    algorithms: ClassVar[frozenset[str]] = frozenset({"auto", "scan_scatter"})
    # The alignment in bytes that an array's address needs, keyed by `Device.platform`.
    alignments: ClassVar[Mapping[str, int]] = {}

    def is_enabled(self, switches: Switches) -> bool:
        return switches.backend != "pallas"

    def why_off(self, call: Call, switches: Switches) -> Refusal | None:
        """For `explain`: how to enable the backend, if it would then serve the call faster."""
        return None

    def demand(self, must_load: bool) -> None:
        """Called when the user sets `simd=True`. With `must_load`, a missing extra may raise."""
        return None

    def get_ready(self, devices: Sequence[Any], switches: Switches) -> Refusal | None:
        """Loads and checks what the backend needs on `devices`, or says why it can't run there."""
        return None

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, switches: Switches
    ) -> Plan[Any] | Refusal:
        """Plans the call if the backend can run on `devices`, which is None for an export."""
        return self.plan(call)

    def plan(self, call: Call) -> Plan[Any] | Refusal:
        if type(call) not in self.planners:
            return NextIsBest(f"the {self.name} backend has no plan for a {type(call).__name__}")
        return self.planners[type(call)](call)


def with_tuning(planners: Planners, tuning: Any) -> Planners:
    """Binds `tuning` as a keyword argument of each planner in a backend's table."""
    return {kind: functools.partial(plan, tuning=tuning) for kind, plan in planners.items()}
