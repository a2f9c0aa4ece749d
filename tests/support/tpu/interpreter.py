"""Runs a function as a TPU would have it, with each kernel in the TPU interpreter.

The interpreter works through ordered callbacks, which a lowering rule can't emit. So the function
runs eagerly, and each primitive is jitted by itself.
"""

import contextlib
import functools
import io
import logging
import types
from unittest import mock

import jax
from jax.experimental.pallas import tpu as pltpu

from jaxcompact._compaction.scatter import expand_p, scatter_p
from jaxcompact._compaction.tile_count import tile_count_p
from jaxcompact._core.choice import Site, recording_choices
from jaxcompact._grouping.group_by import group_p
from jaxcompact._grouping.offsets import repeat_p
from jaxcompact._scans.array_scan import array_scan_p
from jaxcompact._scans.block_scan import block_scan_p

CHIP = types.SimpleNamespace(device_kind="TPU v5 lite")
_PRIMITIVES = (
    tile_count_p,
    block_scan_p,
    array_scan_p,
    scatter_p,
    expand_p,
    group_p,
    repeat_p,
)
_CHECKS = pltpu.InterpretParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    uninitialized_memory="nan",  # For integers, the greatest value.
    num_cores_or_threads=2,
)


class Race(Exception):
    pass


class InterpretedProgram:
    """Callable on NumPy arrays. `choices` is what `explain` would say of the last call."""

    def __init__(self, fn, *args):
        self._fn, self._jitted = fn, {}

    def __call__(self, *args):
        with contextlib.ExitStack() as stack:
            for primitive in _PRIMITIVES:
                impl = functools.partial(self._apply, primitive)
                stack.enter_context(mock.patch.object(primitive, "impl", impl))
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            stack.enter_context(jax.disable_jit())
            self.choices = stack.enter_context(recording_choices())
            return jax.device_get(self._fn(*jax.device_put(args)))

    def _apply(self, primitive, *operands, **params):
        avals = [jax.typeof(x) for x in operands]
        results, _ = primitive.abstract_eval(*avals, **params)
        site = Site(("tpu",), [CHIP], [*avals, *results])
        step = primitive.implementation(avals, site, **params)
        jitted = self._jitted.setdefault((primitive, *avals, *params.items()), jax.jit(step))
        with jax.disable_jit(False), pltpu.force_tpu_interpret_mode(_CHECKS), _raising_on_races():
            return jax.block_until_ready(jitted(*operands))


@contextlib.contextmanager
def _raising_on_races():
    """Depending on its version, JAX prints a race or logs it."""
    report = io.StringIO()
    handler = logging.StreamHandler(report)
    logging.root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(report):
            yield
    finally:
        logging.root.removeHandler(handler)
        pltpu.reset_tpu_interpret_mode_state()
    if "RACE DETECTED" in report.getvalue():
        raise Race(report.getvalue()[:500])
