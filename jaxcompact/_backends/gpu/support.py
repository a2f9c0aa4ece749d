"""Which pairs of GPU and JAX version the kernels run on."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import backend

_NEWEST_GENERATION = 12


def obstacle(devices: Sequence[Any], forced: bool) -> str | None:
    """Why the kernels can't be used on these devices, or None. `forced` opts in to the T4."""
    # Mosaic GPU lowers for the default device, whichever one then runs the kernel.
    found = {
        getattr(d, "compute_capability", None) for d in (*devices, backend.get_default_device())
    }
    capability = found.pop()
    if found or capability is None:
        return "JAX's default device and its GPUs are not all of one GPU generation"
    major, minor = map(int, capability.split("."))
    gpu = f"this GPU is sm_{major}{minor}"
    if (major, minor) < (7, 5) or major > _NEWEST_GENERATION:
        return f"the kernels compile for sm_75 to sm_{_NEWEST_GENERATION}x, and {gpu}"
    old_jax = jax.__version_info__ < (0, 11, 2)
    if major < 9 and old_jax:  # Compiling would abort the process.
        return f"Mosaic GPU needs sm_90 before JAX 0.11.2, and {gpu}"
    if major < 8 and not forced:
        return f"JAX documents Mosaic GPU from sm_80 on, and {gpu}; backend='pallas' opts in"
    if old_jax and importlib.util.find_spec("absl") is None:
        return "Mosaic GPU needs absl-py before JAX 0.11.2: pip install absl-py"
    return None
