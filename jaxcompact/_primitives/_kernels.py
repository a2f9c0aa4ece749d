"""Loads the kernel backends, which rest on experimental parts of JAX that may move."""

import concurrent.futures
import functools
import importlib
import warnings
from types import ModuleType

import jax
import numpy as np
from jax import Array

from jaxcompact._backends import layout
from jaxcompact._backends.layout import Column, Counted, Flags
from jaxcompact._backends.programs import sum_of

NEWEST_TESTED_JAX = (0, 12, 1)
_BY_PATH = {"pallas": ("gpu", "cuda"), "tpu": ("tpu", "tpu")}  # the package and the platform


def load(path: str) -> ModuleType:
    """Imported late, so that a change in Pallas can't break `import jaxcompact`."""
    return importlib.import_module(f"jaxcompact._backends.{_BY_PATH[path][0]}.kernels")


@functools.cache
def api_obstacle(path: str) -> str | None:
    """Why this JAX can't build the kernels, or None. It warns of that, once.

    A fixed trial decides, so an error in a user's own call is never mistaken for this.
    """
    try:
        # JAX's settings are per thread, so a new one is free of the caller's mesh and modes.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(_build, load(path), _BY_PATH[path][1]).result()
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        obstacle = f"the kernels can't be built with the Pallas of JAX {jax.__version__} ({cause})"
        tested = ".".join(map(str, NEWEST_TESTED_JAX))
        advice = f"Using the slower portable path. Upgrade jaxcompact, or install jax<={tested}."
        warnings.warn(f"jaxcompact: {obstacle}. {advice}", RuntimeWarning, stacklevel=1)
        return obstacle
    return None


def _build(backend: ModuleType, platform: str) -> None:
    mask = jax.ShapeDtypeStruct((3 * layout.TILE + 1,), np.bool_)
    traced = jax.jit(functools.partial(_trial, backend)).trace(mask)
    if jax.__version_info__ > NEWEST_TESTED_JAX:
        traced.lower(lowering_platforms=(platform,))


def _trial(backend: ModuleType, mask: Array) -> list[Array]:
    dtype = np.dtype(np.int32)
    words, counts = backend.tile_count(Flags(mask), dtype=dtype)
    settings = {"axis": -1, "reverse": False, "exclusive": False}
    (ends,) = backend.block_scan(counts, operator=sum_of(dtype), **settings)
    return backend.scatter(Counted(words, ends), [Column(None, ends[0])], size=9, total=False)
