"""Chooses how a compaction kernel learns which flags are set, and where its hits go."""

import enum
from typing import NamedTuple

from jaxcompact._backends.gpu.support import predicate_obstacle
from jaxcompact._backends.gpu.tuning import GpuTuning
from jaxcompact._compaction.columns import ColumnCall
from jaxcompact._compaction.tile_count import Flags
from jaxcompact._core.plans import Call, Refusal


class Counting(enum.Enum):
    """How a kernel learns the number of hits before its tile. `explain` prints the values."""

    SEPARATE = "kernel"  # Tile count and block scan run as kernels of their own.
    IN_BLOCK = "kernel that also counts"  # A row fits one block, so no hits come before it.
    SUMS_COUNTS = "count kernel, then a kernel that sums the counts itself"
    LOOK_BACK = "kernel that also counts, with look-back"


class CompactionPlan(NamedTuple):
    tuning: GpuTuning
    tile: int  # the number of flags that one block processes
    counting: Counting = Counting.SEPARATE
    why_mask_first: str | None = None  # why XLA must test the elements instead of the kernel
    stages_values: bool = False  # whether the tested values stay in shared memory, to be moved

    @property
    def misses(self) -> list[Refusal]:
        if not self.why_mask_first:
            return []
        advice = "XLA stores a mask first. Simple comparisons need none."
        return [Refusal(self.why_mask_first, advice)]

    def flags_to_read(self, flags: Flags) -> Flags:
        return Flags(flags.as_bytes()) if self.why_mask_first else flags


def folds_the_count(call: Call, tiles: int, moves_tested: bool, tuning: GpuTuning) -> bool:
    """Whether scatter and expand replace tile count and block scan, for rows of `tiles` tiles."""
    is_short = call.algorithm == "auto" and tiles <= max(tuning.most_tiles_to_sum, 1)
    return is_short or _may_look_back(call, moves_tested)


def _may_look_back(call: Call, moves_tested: bool) -> bool:
    """Under "auto", only where three steps would read the tested array twice, to count and to move.

    Tile count is planned without knowing the columns, so this can't ask whether any is used.
    """
    return call.algorithm == "lookback" or (call.algorithm == "auto" and moves_tested)


def plan_move(call: ColumnCall, tuning: GpuTuning) -> CompactionPlan:
    flags, tiles = call.counted.flags, call.counted.ends.shape[-1]
    if flags is None or not folds_the_count(call, tiles, call.moves_tested, tuning):
        return CompactionPlan(tuning, call.tile)
    looks_back = _may_look_back(call, call.moves_tested) and tiles > 1
    obstacle = predicate_obstacle(flags)
    # Staging keeps a tile's tested elements in shared memory, to move them without a second read.
    # Stage only elements of up to 4 bytes, since wider ones would let few blocks run at once.
    can_stage = looks_back and not obstacle and flags.x.dtype.itemsize <= 4
    has_values = call.moves_tested and any(c.values is not None for c in call.columns)
    if can_stage and has_values:
        return CompactionPlan(tuning, tuning.lookback_staged_tile, Counting.LOOK_BACK, None, True)
    tile = tuning.lookback_tile if looks_back else call.tile
    if flags.x.shape[-1] <= tile:
        counting = Counting.IN_BLOCK
    else:
        counting = Counting.LOOK_BACK if looks_back else Counting.SUMS_COUNTS
    return CompactionPlan(tuning, tile, counting, obstacle)
