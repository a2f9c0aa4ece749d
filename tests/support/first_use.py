"""Runs the kernels' first check in the emulator, as if the described GPU were a real one."""

import contextlib
import functools
from unittest import mock

import jax

from jaxcompact._backends import pallas
from jaxcompact._backends.gpu import support
from tests.support.emulator.program import SM, EmulatedProgram


@contextlib.contextmanager
def unchecked():
    """As in a new process, which has neither checked the kernels nor warned of missing them."""

    def forget():
        pallas._verdict.cache_clear()
        pallas._warn_once.cache_clear()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def checking_in_the_emulator(sm=SM, **settings):
    """Yields a list of the programs that the check runs. `settings` go to each call of one."""
    programs, device = [], lambda _: jax.devices("cpu")[0]

    def compile_for_the_emulator(program, masks):
        programs.append(EmulatedProgram(program, masks, sm=sm))
        return functools.partial(programs[-1], **settings)

    with (
        unchecked(),
        mock.patch.object(pallas, "_compile", compile_for_the_emulator),
        mock.patch.object(pallas, "device_to_check", device),
        mock.patch.object(support, "device_to_check", device),
    ):
        yield programs
