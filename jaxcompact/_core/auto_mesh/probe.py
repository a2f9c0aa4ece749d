"""Checks that XLA calls the right callbacks, on a JAX or a runtime where that is untested."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcompact._core import jax_compat
from jaxcompact._core.auto_mesh.callback import SplitCall, bind_split_call
from jaxcompact._core.auto_mesh.fingerprint import fingerprint
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.plans import Refusal

ADVICE = "Use jax.shard_map, or an explicit mesh."
# The row length and the two addends of the trial program in `_check_two_calls`. That function
# searches the compiled HLO for these numbers, so they are ones that won't occur by chance.
_ROW, _TERMS = 7919, (15_485_863, 32_452_843)


def why_xla_cannot_call_back(devices: Sequence[Any] | None, are_all: bool) -> Refusal | None:
    """Why XLA can't run partitioning callbacks here, as with some plugins and remote compilers.

    `are_all` is false inside a shard_map over some of the mesh's axes.
    """
    if devices is None:
        return Refusal("an exported program can't call back for its shards on an auto mesh", ADVICE)
    if jax_compat.under_compile_time_eval():
        return Refusal("an auto mesh has no callbacks under jax.ensure_compile_time_eval", ADVICE)
    # XLA's older partitioner, GSPMD, would abort the process on a callback inside a shard_map.
    if not are_all and not jax_compat.uses_shardy():
        return Refusal("only Shardy can call back inside a shard_map", "Map over every mesh axis.")
    if devices[0].platform == "cpu" and not jax_compat.is_newer_than_tested():
        return None
    return _verdict(tuple(devices))


@functools.cache
def _verdict(devices: tuple[Any, ...]) -> Refusal | None:
    try:
        jax_compat.in_fresh_thread(functools.partial(_check_two_calls, devices))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        reason = f"XLA could not partition a kernel over an auto mesh ({cause})"
        return Refusal(reason, ADVICE).warn()
    return None


def _is_in_use(device: Any) -> bool:
    """Whether the probe may run on `device`. A first array on an idle GPU reserves its memory."""
    return device.platform == "cpu" or jax_compat.holds_arrays(device)


def _check_two_calls(devices: tuple[Any, ...]) -> None:
    """Compiles two partitioned calls, and runs them only on local devices, so no process waits.

    The calls differ only in their code, so a mix-up of their callbacks would raise no error.
    """
    own = tuple(devices[0].client.local_devices())
    in_use = tuple(filter(_is_in_use, own))
    devices = next((group for group in (in_use, own) if len(group) > 1), devices)
    rows = np.arange(len(devices) * _ROW, dtype=np.int32).reshape(-1, _ROW)
    calls = [_call_that_adds(term, ShapedArray(rows.shape, rows.dtype), devices) for term in _TERMS]
    sharding = NamedSharding(Mesh(devices, ("rows",)), PartitionSpec("rows"))
    both = jax.jit(lambda x: [bind_split_call(call, x)[0] for call in calls])
    program = both.lower(jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=sharding)).compile()
    text = str(program.as_text())
    if f"s32[1,{_ROW}]" not in text or f"s32[{len(devices)},{_ROW}]" in text:
        raise RuntimeError("a sharded batch did not stay on its devices")
    if not all(str(term) in text for term in _TERMS):
        raise RuntimeError("the program lacks the code of one call")
    if devices == in_use:
        with jax.transfer_guard("allow"):
            found = jax.device_get(program(jax.device_put(rows, sharding)))
        if not np.array_equal(found, [rows + term for term in _TERMS]):
            raise RuntimeError("two calls in one program gave wrong values")


def _call_that_adds(term: int, whole: ShapedArray, devices: tuple[Any, ...]) -> SplitCall:
    return SplitCall(
        name=fingerprint("probe", term, whole),
        types=[whole] * 2,
        labels=[("rows", None)] * 2,
        devices=devices,
        knows_its_devices=True,
        run=lambda _shard, operands, _types: [operands[0] + term],
        can_exchange=lambda _shards: False,
    )
