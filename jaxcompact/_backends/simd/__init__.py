"""Vector kernels for the CPU. llvmlite compiles them, and XLA calls them through its FFI.

What they refuse goes to the CPU backend. Each family of operations has a folder with its kernels
and their planner. A kernel is a subclass of `Kernel` that is written in `lang`, and a plan runs it
through a `Launch`. Only `runtime`, which compiles kernels and runs them on XLA's threads, imports
llvmlite. docs/internals/writing-a-kernel.md adds a kernel from start to end.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxcompact._backends.simd import loading
from jaxcompact._backends.simd.compaction import plans as compaction
from jaxcompact._backends.simd.scans import plans as scans
from jaxcompact._backends.simd.scans.backward_pass import plan_backward_pass
from jaxcompact._backends.simd.segments import plans as segments
from jaxcompact._backends.simd.sorting import plans as sorting
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._compaction.scatter import Coordinates, Expand, Scatter
from jaxcompact._compaction.tile_count import TileCount
from jaxcompact._core.jax_compat import is_newer_than_tested
from jaxcompact._core.plans import Backend, Call, Plan, Planners, Refusal, Switches, with_tuning
from jaxcompact._grouping.group_by import Group
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._scans.backward_pass import BackwardPass
from jaxcompact._scans.block_scan import SumCounts
from jaxcompact._scans.description import BlockScan
from jaxcompact._sorting.primitive import Sort
from jaxcompact._sorting.top_k import TopK

_TURN_ON = 'To turn them on, install the extra "simd" and set JAXCOMPACT_SIMD=1 or simd=True.'


_PLANNERS: Planners = {
    TileCount: compaction.plan_tile_count,
    SumCounts: compaction.plan_sum_counts,
    Scatter: compaction.plan_scatter,
    Coordinates: compaction.plan_coordinates,
    Expand: compaction.plan_expand,
    BlockScan: scans.plan_scan,
    BackwardPass: plan_backward_pass,
    SegmentReduce: segments.plan_segment_reduce,
    Sort: sorting.plan_sort,
    Group: sorting.plan_group,
    TopK: sorting.plan_top_k,
}


class SimdBackend(Backend):
    name = "simd"
    platform = "cpu"
    hardware = "a CPU"

    def __init__(self, tuning: SimdTuning | None = None) -> None:
        self.tuning = tuning or SimdTuning()
        self.planners = with_tuning(_PLANNERS, self.tuning)

    def is_enabled(self, switches: Switches) -> bool:
        is_on = loading.has_run_on_this_system() if switches.simd is None else switches.simd
        return is_on and switches.backend == "auto"

    def why_off(self, call: Call, switches: Switches) -> Refusal | None:
        if switches.backend != "auto" or isinstance(self.plan(call), Refusal):
            return None
        if switches.simd is False:
            return Refusal("the vector kernels are off", _TURN_ON)
        return Refusal("the vector kernels start off on any system but x86-64 Linux", _TURN_ON)

    def demand(self, must_load: bool) -> None:
        """Registers the handler at once, so that a saved executable finds it.

        JAX may put a registration off until its backend starts, which would then fail if XLA
        refused the handler. So on an untested JAX, the backend must start first.
        """
        if not must_load:
            return None if is_newer_than_tested() else loading.load_while_importing(self.tuning.cpu)
        if is_newer_than_tested():
            jax.devices("cpu")
        if refusal := loading.why_kernels_cannot_load(self.tuning.cpu):
            why = f"{refusal.reason}. {refusal.advice}"
            raise ImportError(f"simd=True and JAXCOMPACT_SIMD=1 can't be honoured: {why}")

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, switches: Switches
    ) -> Plan[Any] | Refusal:
        if devices is None:
            return Refusal("an exported program can't take the vector kernels along")
        if switches.simd:
            self.demand(must_load=True)
        if isinstance(answer := self.plan(call), Refusal):
            return answer
        # `get_ready` comes after the other checks, since it imports llvmlite.
        return self.get_ready(devices, switches) or answer

    def get_ready(self, devices: Sequence[Any], switches: Switches) -> Refusal | None:
        refusal = loading.why_kernels_cannot_load(self.tuning.cpu)
        if isinstance(refusal, loading.UnsupportedJax):
            loading.warn_once(refusal)
        return refusal
