"""The base of the backends with Pallas kernels, which rest on JAX's experimental APIs.

The kernels are checked on the user's own device, before a process first relies on them. A fixed
program decides, so an error in a user's own call is never mistaken for a fault of the kernels. The
check can't survive a crash or a hang.
"""

import abc
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._compaction.tile_count import Counted, Flags, TileCount
from jaxcompact._core import jax_compat
from jaxcompact._core.jax_compat import NEWEST_TESTED_WITH_PALLAS, dotted, has_untested_pallas
from jaxcompact._core.plans import TILE, Backend, Call, Hazard, Plan, Refusal, Switches
from jaxcompact._scans.block_scan import SumCounts

# The mask length with which `_check` tests each algorithm. "scan_scatter" runs the separate count,
# scan and scatter kernels. "lookback" runs a fused kernel, as does "auto" on a backend without it.
_LENGTHS = {"scan_scatter": 3 * TILE + 1, "lookback": 2 * TILE + 1, "auto": TILE - 1}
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
            # Warn only if a kernel exists for this call. None exists for a sort, for example.
            if refusal.advice and not becomes_an_error and isinstance(self.plan(call), Plan):
                _warn_once(refusal)
            return refusal
        if isinstance(answer := self.plan(call), Refusal):
            return answer
        # Check the kernels last, since that imports Pallas, which a refused call doesn't need.
        return why_kernels_fail(type(self)) or answer

    def _check_site(self, devices: Sequence[Any] | None, switches: Switches) -> Refusal | None:
        if jax_compat.under_compile_time_eval():
            return Refusal("kernels can't be traced under jax.ensure_compile_time_eval")
        if devices is None:
            return Refusal("the device that will run an exported program is unknown")
        return self.check_devices(devices, switches.backend == "pallas")


class WrongAnswer(Exception):
    pass


_warn_once = functools.cache(Refusal.warn)


def advice_on_pallas() -> str:
    return f"Upgrade jaxcompact, or install jax<={dotted(NEWEST_TESTED_WITH_PALLAS)}."


def device_to_check(platform: str) -> Any | None:
    """The device to check the kernels on. None with several processes, which could disagree."""
    if platform not in jax_compat.started_platforms() or jax.process_count(platform) > 1:
        return None
    # The check should use the program's own device, but JAX doesn't tell a lowering rule which that
    # is. The best guess is a device that already holds arrays, and then the default device.
    devices, default = jax.local_devices(backend=platform), jax_compat.get_default_device()
    return max(devices, key=lambda device: (jax_compat.holds_arrays(device), device == default))


def why_kernels_fail(backend_type: type) -> Refusal | None:
    """Checks a backend's kernels, once per process. Returns why they failed and warns, or None."""
    with _checking:
        return _verdict(backend_type)


@functools.cache
def _verdict(backend_type: Any) -> Refusal | None:
    # JAX's default device is thread-local, so choose the device before the new thread starts.
    device = device_to_check(backend_type.platform)
    try:
        jax_compat.in_fresh_thread(lambda: _check(backend_type(), device))
    except Exception as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise  # Running out of memory is no fault of the kernels, so don't cache a failure.
        first_line, _, _ = str(error).partition("\n")
        cause = f"{type(error).__name__}: {first_line}"
        reason = f"the kernels failed their first check, with JAX {jax.__version__} ({cause})"
        advice = advice_on_pallas() if has_untested_pallas() else "A newer driver may help."
        _warn_once(refusal := Refusal(reason, advice))
        return refusal
    return None


@jax.disable_jit(False)
@jax.check_tracer_leaks(False)  # Pallas keeps its own tracers alive, which would count as leaks.
def _check(backend: Backend, device: Any | None) -> None:
    """Compares the kernels' `findall` with NumPy's. Without a device, only traces or lowers it."""
    program = functools.partial(_find_indices, backend)
    algorithms = [name for name in _LENGTHS if name in backend.algorithms][:2]
    masks = {name: np.random.default_rng(0).random(_LENGTHS[name]) < 0.5 for name in algorithms}
    if device is None:
        traced = jax.jit(program).trace(masks)
        if has_untested_pallas():
            traced.lower(lowering_platforms=(backend.platform,))
        return
    # Make `device` the default, since Mosaic GPU lowers for that device wherever the arrays are.
    with jax.transfer_guard("allow"), jax.default_device(device):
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
