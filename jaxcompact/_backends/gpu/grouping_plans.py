"""Plans the GPU's counting sort and segment reduction: which calls they serve, and their tiles."""

import dataclasses
import math

import numpy as np

from jaxcompact._backends.gpu.scan_plans import LookBack, panel_width, plan_look_back
from jaxcompact._backends.gpu.support import check_scan
from jaxcompact._backends.gpu.tuning import GpuTuning, registers_for
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._core.plans import NextIsBest, Refusal
from jaxcompact._core.types import ceil_div, round_up
from jaxcompact._grouping.group_by import Group
from jaxcompact._grouping.segments import SegmentReduce

_MOST_INDICES = np.iinfo(np.int32).max  # These kernels' indices are int32.


@dataclasses.dataclass(frozen=True)
class GroupPlan:
    """A block processes one tile of a row, and each of its threads processes `items` keys."""

    rows: int
    length: int
    num_groups: int
    threads: int
    items: int
    items_at_once: int

    @property
    def buckets(self) -> int:
        return self.num_groups + 1

    @property
    def tile(self) -> int:
        return self.threads * self.items

    @property
    def tiles(self) -> int:
        return ceil_div(self.length, self.tile)

    @property
    def counts_shape(self) -> tuple[int, int]:
        """A row has the first bucket's count for each tile, then the second's, and so on.

        That is the order of the result, so one scan gives each tile's offset in each group.
        """
        return self.rows, self.buckets * self.tiles


def check_keys(call: Group, tuning: GpuTuning) -> Refusal | None:
    *batch, length = call.keys.shape
    if length > _MOST_INDICES:
        return Refusal(f"the kernels sort up to {_MOST_INDICES} keys")
    if length < tuning.group_threads and math.prod(batch) > tuning.most_short_group_rows:
        return Refusal("the kernels take a block for each row, which these rows would not fill")
    return None


def plan_group(call: Group, tuning: GpuTuning) -> GroupPlan | Refusal:
    *batch, length = call.keys.shape
    if call.num_groups > tuning.most_groups:
        return Refusal(f"the kernels count up to {tuning.most_groups} groups")
    if refusal := check_keys(call, tuning):
        return refusal
    threads, at_once = tuning.group_threads, tuning.group_keys_at_once
    items = min(tuning.group_keys_per_thread, round_up(ceil_div(length, threads), at_once))
    return GroupPlan(math.prod(batch), length, call.num_groups, threads, items, at_once)


@dataclasses.dataclass(frozen=True)
class SegmentPlan:
    """The rows and offsets of all `members` of a batch are items. A thread takes `span` of them."""

    members: int
    members_per_offsets: int  # the number of neighbouring members that share their offsets
    length: int
    segments: int
    inits_per_member: int  # 1, or `segments`
    inner: int  # the elements of a row, which are reduced apart from each other
    width: int  # the number of those that one block takes
    threads: int
    span: int
    rows_in_flight: int  # the rows that a thread loads before it stores any
    looks_back: LookBack

    @property
    def markers(self) -> int:
        return self.members * (self.segments + 1)

    @property
    def all_items(self) -> int:
        return self.members * self.length + self.markers

    @property
    def panels(self) -> int:
        return ceil_div(self.inner, self.width)

    @property
    def spans(self) -> int:
        return self.threads // self.width

    @property
    def tile(self) -> int:
        return self.spans * self.span

    @property
    def tiles(self) -> int:
        return ceil_div(self.all_items, self.tile)


def plan_segments(call: SegmentReduce, tuning: GpuTuning) -> SegmentPlan | Refusal:
    """A refused call falls back to a scan with resets, which reports its own refusals."""
    shape, operator = call.leaves[0].shape, call.operator
    if call.algorithm == "scan_scatter":
        return NextIsBest("the kernel looks back")
    if operator.is_product:
        return NextIsBest("the kernel has no separate exponents")
    if refusal := check_scan(operator, (call.length,), 0):
        return NextIsBest(refusal.reason)
    limbs, inner = sum(map(registers_for, operator.dtypes)), math.prod(shape[call.axis + 1 :])
    # A span has a bit for each item in one word. An odd length avoids bank conflicts.
    span = (min(WORD, tuning.segment_values_per_thread // limbs) - 1) | 1
    rounds = ceil_div(span * limbs, tuning.segment_registers_in_flight)
    width = panel_width(inner)
    plan = SegmentPlan(
        members=math.prod(shape[: call.axis]),
        members_per_offsets=math.prod(shape[call.offsets.ndim - 1 : call.axis]),
        length=call.length,
        segments=call.offsets.shape[-1] - 1,
        inits_per_member=call.inits[0].shape[call.axis],
        inner=inner,
        width=width,
        threads=tuning.segment_threads,
        span=span,
        rows_in_flight=ceil_div(span, rounds),
        looks_back=plan_look_back(width, limbs + 1, tuning),
    )
    if plan.tiles * plan.tile * round_up(inner, plan.width) > _MOST_INDICES:
        return NextIsBest(f"the kernel numbers up to {_MOST_INDICES} elements and results")
    return plan
