"""The base of the backends with Pallas kernels, which rest on experimental parts of JAX."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcompact._backends.calls import BlockScan, Call, Scatter, TileCount
from jaxcompact._backends.interface import Backend, Plan, Refusal
from jaxcompact._backends.masks import TILE, Column, Counted, Flags
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import (
    NEWEST_TESTED_WITH_PALLAS,
    has_untested_pallas,
    in_fresh_thread,
    under_compile_time_eval,
)
from jaxcompact._operators.operator import sum_of_counts


class PallasBackend(Backend):
    def is_enabled(self, backend_option: str, simd_option: bool) -> bool:
        return backend_option != "xla"

    @abc.abstractmethod
    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        """Why the kernels can't run on `devices`, or None. `insisted` means backend="pallas"."""

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, backend_option: str
    ) -> Plan[Any] | Refusal:
        if under_compile_time_eval():
            return Refusal("kernels can't be traced under jax.ensure_compile_time_eval")
        if devices is None:
            return Refusal("the device that will run an exported program is unknown")
        answer = self.check_devices(devices, backend_option == "pallas") or self.plan(call)
        if isinstance(answer, Refusal):
            return answer
        return check_kernels_build(type(self)) or answer  # last, since it imports Pallas


def advice_on_pallas() -> str:
    tested = ".".join(map(str, NEWEST_TESTED_WITH_PALLAS))
    return f"Upgrade jaxcompact, or install jax<={tested}."


@functools.cache
def check_kernels_build(backend_type: type[Backend]) -> Refusal | None:
    """Returns why this JAX can't build the kernels, or None. A failure also warns, once.

    A fixed trial call decides, so an error in a user's own call is never mistaken for this.
    """
    try:
        in_fresh_thread(lambda: _build(backend_type()))
    except Exception as error:
        first_line, _, _ = str(error).partition("\n")
        cause = f"{type(error).__name__}: {first_line}"
        reason = f"the kernels can't be built with the Pallas of JAX {jax.__version__} ({cause})"
        message = f"jaxcompact: {reason}. Using the slower portable path. {advice_on_pallas()}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return Refusal(reason, advice_on_pallas())
    return None


def _build(backend: Backend) -> None:
    mask = jax.ShapeDtypeStruct((3 * TILE + 1,), np.bool_)  # long enough to need a block scan
    traced = jax.jit(functools.partial(_find_indices, backend)).trace(mask)
    if has_untested_pallas():
        traced.lower(lowering_platforms=(backend.platform,))


def _find_indices(backend: Backend, mask: Array) -> list[Array]:
    def run(call: Call) -> list[Array]:
        plan = backend.plan(dataclasses.replace(call, algorithm="scan_scatter"))
        assert isinstance(plan, Plan), plan
        return plan.run(call)

    dtype = np.dtype(np.int32)
    words, counts = run(TileCount(Flags(mask), dtype))
    (ends,) = run(BlockScan(sum_of_counts(dtype), [counts], [], Direction(axis=0)))
    return run(Scatter(Counted(words, ends), [Column(None, ends[0])], size=9))
