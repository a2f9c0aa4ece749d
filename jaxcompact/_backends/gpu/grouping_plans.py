"""Plans the GPU's counting sort: which calls it serves, and how their keys are cut into tiles."""

import dataclasses
import math

import numpy as np

from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._core.plans import Refusal
from jaxcompact._core.types import ceil_div, round_up
from jaxcompact._grouping.group_by import Group

_MOST_KEYS = np.iinfo(np.int32).max  # `check_keys` refuses longer rows, as indices are int32.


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
    if length > _MOST_KEYS:
        return Refusal(f"the kernels sort up to {_MOST_KEYS} keys")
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
