"""Which chips and calls the TPU kernels can serve."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcompact._backends.layout import WORD, ceil_div
from jaxcompact._backends.tpu import _tuning

_CHIPS = {
    "TPU v4",
    "TPU v5 lite",
    "TPU v5e",
    "TPU v5",
    "TPU v5p",
    "TPU v6 lite",
    "TPU v6e",
    "TPU7x",
}

# By the compiler's estimates a kernel would gain at most 1.4x, and that for integers only.
SCAN_OBSTACLE = "on a TPU a kernel would gain little over XLA's own scan"
EXPAND_OBSTACLE = "there is no TPU kernel for expand"


def obstacle(devices: Sequence[Any]) -> str | None:
    """Why the kernels can't be used on these devices, or None."""
    if unknown := {device.device_kind for device in devices} - _CHIPS:
        return f"the kernels compile for TPU v4 to 7x, and this is a {min(unknown)}"
    return None


def index_obstacle(dtype: np.dtype) -> str | None:
    return "the TPU kernels have no int64, which x64 makes indices" if dtype == np.int64 else None


def scatter_obstacle(words: tuple[int, ...], dtype: np.dtype) -> str | None:
    """For words of this shape and indices of this dtype."""
    rows, length = math.prod(words[:-1]), words[-1] * WORD
    steps = rows * (ceil_div(length, _tuning.step_length(length)) + 1)
    if length > _tuning.LONGEST_SHORT_ROW and steps > _tuning.MOST_STEPS:
        return f"the offsets of over {_tuning.MOST_STEPS} steps wouldn't fit a TPU's SMEM"
    return index_obstacle(dtype)
