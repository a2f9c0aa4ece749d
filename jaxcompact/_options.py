"""The settings that steer the choice of backend."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import jax

Backend = Literal["auto", "pallas", "xla"]
Algorithm = Literal["auto", "scan_scatter", "lookback"]


class Options(NamedTuple):
    # Tests and benchmarks may also name "portable", to run that backend on a CPU.
    backend: str = "auto"
    algorithm: str = "auto"


# Read it while tracing and bind it as a parameter: lowering may come after the context's exit.
current_options = jax.make_user_context(Options())


def options(
    backend: Backend = "auto", algorithm: Algorithm = "auto"
) -> contextlib.AbstractContextManager[None]:
    """Context manager that forces a backend or an algorithm.

    The choice holds for calls traced in this thread and is part of the jit cache key. A call
    that can't honour it raises a ValueError that says why.

    Args:
        backend: "auto" picks the fastest path that works, "pallas" insists on the kernels
            and "xla" rules them out.
        algorithm: "scan_scatter" counts, scans and scatters. "auto" does too, but in one launch
            where a row fits a GPU's block. "lookback" takes a single pass on NVIDIA GPUs; it has
            been emulated, and not yet run on hardware.

    Example:
        >>> with jaxcompact.options(backend="xla"):
        ...     print(jaxcompact.findall(jnp.array([False, True, True])))
        [1 2]
    """
    for name, value, kind in ("backend", backend, Backend), ("algorithm", algorithm, Algorithm):
        if value not in get_args(kind):
            raise ValueError(f"options: {name} must be one of {get_args(kind)}, got {value!r}")
    return _using(Options(backend, algorithm))


@contextlib.contextmanager
def _using(chosen: Options) -> Iterator[None]:
    with current_options(chosen):
        yield
