"""Pallas kernels for a TPU's TensorCore.

This file makes the plans, without importing Pallas. `scatter.py` runs them, by `kernels.py`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.pallas import PallasBackend
from jaxcompact._backends.tpu import tuning
from jaxcompact._compaction.scatter import OnlyTotal, Scatter
from jaxcompact._compaction.tile_count import WORD, TileCount, pack_words, reduce_groups
from jaxcompact._core.plans import LeftToXla, NextIsBest, Plan, Planners, Refusal
from jaxcompact._core.types import ceil_div
from jaxcompact._scans.block_scan import SumCounts
from jaxcompact._scans.description import BlockScan
from jaxcompact._sorting.primitive import Sort
from jaxcompact._sorting.top_k import TopK

_CHIPS = {f"TPU {v}" for v in ("v4", "v5 lite", "v5e", "v5", "v5p", "v6 lite", "v6e")} | {"TPU7x"}
_NO_INT64 = Refusal("the TPU kernels have no int64, which x64 makes indices", "Turn x64 off.")


def _count_flags(call: TileCount) -> list[Array]:
    """Counts from the unpacked flags, so XLA can drop the packing if scatter reads those too."""
    count = lambda tiles: (tiles != 0).sum(-1, dtype=call.dtype)
    counts = reduce_groups(count, call.flags.as_bytes().astype(jnp.int8), call.tile)
    return [pack_words(call.flags), counts]


def _plan_tile_count(call: TileCount) -> Plan[TileCount] | Refusal:
    return _NO_INT64 if call.dtype == np.int64 else Plan(_count_flags, "fusions")


def _plan_sum_counts(call: SumCounts) -> Plan[SumCounts] | Refusal:
    return _NO_INT64 if call.counts.dtype == np.int64 else call.portable_plan()


def _plan_scatter(call: Scatter) -> Plan[Scatter] | Refusal:
    words, ends, flags = call.counted
    length = flags.x.shape[-1] if flags else words.shape[-1] * WORD
    long_rows = length > tuning.LONGEST_SHORT_ROW
    offsets_per_row = ceil_div(length, tuning.block_length(length)) + 1
    if long_rows and math.prod(call.counted.batch) * offsets_per_row > tuning.MOST_BLOCKS:
        most = tuning.MOST_BLOCKS
        return Refusal(f"the offsets of over {most} blocks wouldn't fit a TPU's SMEM")
    if ends.dtype == np.int64:
        return _NO_INT64
    form = "kernel, tile after tile" if long_rows else "kernel, rows side by side"
    return Plan(functools.partial(_scatter, long_rows), form)


def _scatter(long_rows: bool, call: Scatter) -> list[Array]:
    from jaxcompact._backends.tpu.scatter import scatter

    return scatter(call, long_rows)


_PLANNERS: Planners = {
    TileCount: _plan_tile_count,
    SumCounts: _plan_sum_counts,
    Scatter: _plan_scatter,
    OnlyTotal: OnlyTotal.portable_plan,
    # By the TPU compiler's estimates, a scan kernel would gain at most 1.4x, and only for integers.
    BlockScan: lambda call: NextIsBest("on a TPU a kernel would gain little over XLA's own scan"),
    Sort: lambda call: LeftToXla("there is no TPU kernel for a sort"),
    TopK: lambda call: LeftToXla("there is no TPU kernel for a top-k"),
}


class TpuBackend(PallasBackend):
    name = "tpu"
    platform = "tpu"
    hardware = "a TPU"
    planners = _PLANNERS

    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        if unknown := {device.device_kind for device in devices} - _CHIPS:
            return Refusal(f"the kernels compile for TPU v4 to 7x, and this is a {min(unknown)}")
        return None
