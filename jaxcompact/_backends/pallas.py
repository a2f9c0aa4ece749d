"""The base of the backends with Pallas kernels, which rest on experimental parts of JAX."""

import abc
from collections.abc import Sequence
from typing import Any

from jaxcompact._backends.calls import Call
from jaxcompact._backends.first_use import why_kernels_fail
from jaxcompact._backends.interface import Backend, Plan, Refusal, Switches
from jaxcompact._core.jax_compat import under_compile_time_eval


class PallasBackend(Backend):
    def is_enabled(self, switches: Switches) -> bool:
        return switches.backend != "xla"

    @abc.abstractmethod
    def check_devices(self, devices: Sequence[Any], insisted: bool) -> Refusal | None:
        """Why the kernels can't run on `devices`, or None. `insisted` means backend="pallas"."""

    def plan_on(
        self, devices: Sequence[Any] | None, call: Call, switches: Switches
    ) -> Plan[Any] | Refusal:
        if under_compile_time_eval():
            return Refusal("kernels can't be traced under jax.ensure_compile_time_eval")
        if devices is None:
            return Refusal("the device that will run an exported program is unknown")
        answer = self.check_devices(devices, switches.backend == "pallas") or self.plan(call)
        if isinstance(answer, Refusal):
            return answer
        return why_kernels_fail(type(self)) or answer  # last, since it imports Pallas
