"""Checks that XLA calls back, on a JAX or a runtime where that has not been tested."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcompact._core.auto_mesh.callback import SplitCall, run_job
from jaxcompact._core.jax_compat import (
    ShapedArray,
    in_fresh_thread,
    is_newer_than_tested,
    under_compile_time_eval,
    uses_shardy,
)
from jaxcompact._core.plans import Refusal

ADVICE = "Use jax.shard_map, or an explicit mesh."
_ROW = 7919  # any length that the compiled program would not otherwise mention


def why_xla_cannot_call_back(devices: Sequence[Any] | None, are_all: bool) -> Refusal | None:
    """A plugin may lack the means, and a remote compiler can't reach this process.

    `are_all` is false inside a shard_map over some of the mesh's axes.
    """
    if devices is None:
        return Refusal("an exported program can't call back for its shards on an auto mesh", ADVICE)
    if under_compile_time_eval():
        return Refusal("an auto mesh has no callbacks under jax.ensure_compile_time_eval", ADVICE)
    if not are_all and not uses_shardy():  # JAX would abort the process.
        return Refusal("only Shardy can call back inside a shard_map", "Map over every mesh axis.")
    if devices[0].platform == "cpu" and not is_newer_than_tested():
        return None
    return _verdict(tuple(devices))


@functools.cache
def _verdict(devices: tuple[Any, ...]) -> Refusal | None:
    own = tuple(devices[0].client.local_devices())
    try:
        in_fresh_thread(functools.partial(_compile_a_job, own if len(own) > 1 else devices))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        reason = f"XLA could not partition a kernel over an auto mesh ({cause})"
        message = f"jaxcompact: {reason}. Using the slower portable path. {ADVICE}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return Refusal(reason, ADVICE)
    return None


def _compile_a_job(devices: tuple[Any, ...]) -> None:
    """It only compiles, so it waits for no other process."""
    whole = ShapedArray((len(devices), _ROW), np.float32)
    job = SplitCall(
        name="probe",
        types=[whole] * 2,
        labels=[("rows", None)] * 2,
        devices=devices,
        knows_its_devices=True,
        run=lambda _shard, operands, _types: [-operands[0]],
        can_exchange=lambda _shards: False,
    )
    sharding = NamedSharding(Mesh(devices, ("rows",)), PartitionSpec("rows"))
    rows = jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=sharding)
    text = jax.jit(functools.partial(run_job, job)).lower(rows).compile().as_text()
    if f"f32[1,{_ROW}]" not in str(text) or f"f32[{len(devices)},{_ROW}]" in str(text):
        raise RuntimeError("a sharded batch did not stay on its devices")
