"""The TPU backend's plans. Pallas is imported only when one of them runs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxcompact._backends.calls import BlockScan, Expand, Scatter, TileCount
from jaxcompact._backends.interface import NextIsBest, Plan, Refusal
from jaxcompact._backends.masks import WORD
from jaxcompact._backends.pallas import PallasBackend
from jaxcompact._backends.portable.block_scan import sum_counts
from jaxcompact._backends.tpu import tuning
from jaxcompact._backends.tpu.tile_count import tile_count
from jaxcompact._core.lengths import ceil_div

_CHIPS = {f"TPU {v}" for v in ("v4", "v5 lite", "v5e", "v5", "v5p", "v6 lite", "v6e")} | {"TPU7x"}
_NO_INT64 = Refusal("the TPU kernels have no int64, which x64 makes indices", "Turn x64 off.")


class TpuBackend(PallasBackend):
    name = "tpu"
    platform = "tpu"
    hardware = "a TPU"

    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        if unknown := {device.device_kind for device in devices} - _CHIPS:
            return Refusal(f"the kernels compile for TPU v4 to 7x, and this is a {min(unknown)}")
        return None

    def plan_tile_count(self, call: TileCount) -> Plan[TileCount] | Refusal:
        return _NO_INT64 if call.dtype == np.int64 else Plan(tile_count, "fusions")

    def plan_block_scan(self, call: BlockScan) -> Plan[BlockScan] | Refusal:
        if not call.sums_tile_counts:
            # By the compiler's estimates a kernel would gain at most 1.4x, and only for integers.
            return NextIsBest("on a TPU a kernel would gain little over XLA's own scan")
        return _NO_INT64 if call.leaves[0].dtype == np.int64 else Plan(sum_counts, "XLA's scan")

    def plan_scatter(self, call: Scatter) -> Plan[Scatter] | Refusal:
        words, ends, flags = call.counted
        length = flags.x.shape[-1] if flags else words.shape[-1] * WORD
        long_rows = length > tuning.LONGEST_SHORT_ROW
        steps_per_row = ceil_div(length, tuning.step_length(length)) + 1
        if long_rows and math.prod(call.counted.batch) * steps_per_row > tuning.MOST_STEPS:
            most = tuning.MOST_STEPS
            return Refusal(f"the offsets of over {most} steps wouldn't fit a TPU's SMEM")
        if ends.dtype == np.int64:
            return _NO_INT64
        form = "kernel, tile after tile" if long_rows else "kernel, rows side by side"
        return Plan(functools.partial(_scatter, long_rows), form)

    def plan_expand(self, call: Expand) -> Refusal:
        return NextIsBest("there is no TPU kernel for expand")


def _scatter(long_rows: bool, call: Scatter) -> list[Array]:
    from jaxcompact._backends.tpu.scatter import scatter

    return scatter(call, long_rows)
