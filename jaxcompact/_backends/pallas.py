"""The base of the backends with Pallas kernels, which rest on experimental parts of JAX.

It checks the kernels on the user's own device, before a process first relies on them. A fixed
program decides, so an error in a user's own call is never mistaken for a fault of the kernels. The
check can't survive a crash or a hang.
"""

import abc
import dataclasses
import functools
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._compaction.tile_count import Counted, Flags, TileCount
from jaxcompact._core.jax_compat import (
    NEWEST_TESTED_WITH_PALLAS,
    dotted,
    get_default_device,
    has_untested_pallas,
    holds_arrays,
    in_fresh_thread,
    started_platforms,
    under_compile_time_eval,
)
from jaxcompact._core.plans import TILE, Backend, Call, Hazard, Plan, Refusal, Switches
from jaxcompact._scans.block_scan import SumCounts

# By algorithm: the three separate steps across several tiles, and the kernel that fuses them.
_LENGTHS = {"scan_scatter": 3 * TILE + 1, "auto": TILE - 1}
_INDEX, _PADDING = np.dtype(np.int32), -1
_OUT_OF_MEMORY = re.compile("resource.exhausted|out.of.memory", re.IGNORECASE)
_checking = threading.Lock()

Masks = dict[str, Any]


class PallasBackend(Backend, abc.ABC):
    def is_enabled(self, switches: Switches) -> bool:
        return switches.backend != "xla"

    @abc.abstractmethod
    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        """Why the kernels can't run on `devices`, or None. `insisted` means backend="pallas".

        Give advice only where the user can mend the cause, since advice becomes a warning.
        """

    def get_ready(self, devices: Sequence[Any], switches: Switches) -> Refusal | None:
        return self._check_site(devices, switches) or why_kernels_fail(type(self))

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, switches: Switches
    ) -> Plan[Any] | Refusal:
        if refusal := self._check_site(devices, switches):
            becomes_an_error = switches.backend == "pallas" and not isinstance(refusal, Hazard)
            # A call that has no kernel anyway, such as a sort, loses nothing.
            if refusal.advice and not becomes_an_error and isinstance(self.plan(call), Plan):
                _warn_once(refusal)
            return refusal
        if isinstance(answer := self.plan(call), Refusal):
            return answer
        return why_kernels_fail(type(self)) or answer  # last, since it imports Pallas

    def _check_site(self, devices: Sequence[Any] | None, switches: Switches) -> Refusal | None:
        if under_compile_time_eval():
            return Refusal("kernels can't be traced under jax.ensure_compile_time_eval")
        if devices is None:
            return Refusal("the device that will run an exported program is unknown")
        return self.check_devices(devices, switches.backend == "pallas")


class WrongAnswer(Exception):
    pass


@functools.cache
def _warn_once(refusal: Refusal) -> None:
    message = f"jaxcompact: {refusal.reason}. Using the slower portable path. {refusal.advice}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def advice_on_pallas() -> str:
    return f"Upgrade jaxcompact, or install jax<={dotted(NEWEST_TESTED_WITH_PALLAS)}."


def device_to_check(platform: str) -> Any | None:
    """None if there is none, or if other processes could come to another verdict than this one."""
    if platform not in started_platforms() or jax.process_count(platform) > 1:
        return None
    # JAX doesn't tell a lowering rule its devices. The call's arrays are on them, though.
    devices, default = jax.local_devices(backend=platform), get_default_device()
    return max(devices, key=lambda device: (holds_arrays(device), device == default))


def why_kernels_fail(backend_type: type) -> Refusal | None:
    """Runs the check, unless it has run. A failure also warns, once."""
    with _checking:
        return _verdict(backend_type)


@functools.cache
def _verdict(backend_type: Any) -> Refusal | None:
    device = device_to_check(backend_type.platform)  # The default device is set for each thread.
    try:
        in_fresh_thread(lambda: _check(backend_type(), device))
    except Exception as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise  # Memory that has run out says nothing of the kernels, so no verdict is kept.
        first_line, _, _ = str(error).partition("\n")
        cause = f"{type(error).__name__}: {first_line}"
        reason = f"the kernels failed their first check, with JAX {jax.__version__} ({cause})"
        advice = advice_on_pallas() if has_untested_pallas() else "A newer driver may help."
        _warn_once(refusal := Refusal(reason, advice))
        return refusal
    return None


@jax.disable_jit(False)
@jax.check_tracer_leaks(False)  # Pallas keeps tracers of its own alive.
def _check(backend: Backend, device: Any | None) -> None:
    """Without a device it only builds the program, which comes out the same in every process."""
    program = functools.partial(_find_indices, backend)
    masks = {name: np.random.default_rng(0).random(n) < 0.5 for name, n in _LENGTHS.items()}
    if device is None:
        traced = jax.jit(program).trace(masks)
        if has_untested_pallas():
            traced.lower(lowering_platforms=(backend.platform,))
        return
    with jax.transfer_guard("allow"), jax.default_device(device):  # Mosaic GPU lowers for that.
        on_device = jax.device_put(masks, device)
        found = jax.device_get(_compile(program, on_device)(on_device))
    for algorithm, mask in masks.items():
        hits = np.flatnonzero(mask)
        expected = np.pad(hits, (0, mask.size - hits.size), constant_values=_PADDING)
        if wrong := np.count_nonzero(found[algorithm] != expected):
            raise WrongAnswer(f"{wrong} of {mask.size} indices are wrong")


def _compile(program: Callable[[Masks], Masks], masks: Masks) -> Callable[[Masks], Masks]:
    return jax.jit(program).trace(masks).lower().compile()


def _find_indices(backend: Backend, masks: Masks) -> Masks:
    def find(algorithm: str, mask: Array) -> Array:
        def run(call: Call) -> list[Array]:
            plan = backend.plan(dataclasses.replace(call, algorithm=algorithm))
            assert isinstance(plan, Plan), plan
            return plan.run(call)

        words, counts = run(TileCount(Flags(mask), _INDEX))
        (ends,) = run(SumCounts(counts))
        indices = Column(None, jax.lax.full((), _PADDING, _INDEX))
        return run(Scatter(Counted(words, ends, Flags(mask)), [indices], mask.size))[0]

    return {algorithm: find(algorithm, mask) for algorithm, mask in masks.items()}
