"""Copies an array that starts at an address which a backend's kernels would refuse.

JAX's own arrays are aligned. One from DLPack may be a view into the middle of another library's.
"""

from typing import Any

import jax
from jax import Array

from jaxcompact._core.jax_compat import (
    Tracer,
    ad,
    batching,
    core,
    eval_context,
    get_default_device,
    mlir,
)
from jaxcompact._dispatch.backends import ALIGNMENTS


def realign(x: Any) -> Any:
    """`x`, or an aligned copy of it. A compiled program can't see addresses, so it never copies."""
    if not isinstance(x, Array) or get_default_device().platform not in ALIGNMENTS:
        return x
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):  # No kernel reads keys.
        return x
    # Through the primitive, an eager vmap or grad reaches the array behind its tracer.
    return realign_p.bind(x) if isinstance(x, Tracer) else _copy_if_misaligned(x)


def _copy_if_misaligned(x: Any) -> Any:
    shards = x.addressable_shards if isinstance(x, Array) else []
    if all(map(_is_aligned, shards)):
        return x
    # Unlike a computation, a transfer accepts any address. It runs eagerly even under jit, so that
    # a concrete mask stays concrete.
    with eval_context():
        return jax.device_put(x, may_alias=False)


def _is_aligned(shard: Any) -> bool:
    alignment = ALIGNMENTS.get(shard.device.platform)
    return alignment is None or shard.data.unsafe_buffer_pointer() % alignment == 0


realign_p = core.Primitive("jaxcompact_realign")
realign_p.def_impl(_copy_if_misaligned)
realign_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(realign_p, lambda _, x: [x])
batching.defvectorized(realign_p)
ad.deflinear2(realign_p, lambda cotangent, _: [ad.instantiate_zeros(cotangent)])
