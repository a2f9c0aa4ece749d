"""The derivatives of a sum, and of the recurrence h[i] = a[i] * h[i - 1] + b[i].

Each is linear in one leaf, with or without resets. Its other leaves, the decay and the flags, say
how much of the previous state is carried on. The transpose is the same scan in the other direction.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxcompact._backends.calls import BlockScan
from jaxcompact._core.directions import Direction, at_position, shifted_in
from jaxcompact._core.jax_compat import ad
from jaxcompact._core.resets import zeroed
from jaxcompact._core.types import full_position
from jaxcompact._operators.operator import DECAY
from jaxcompact._operators.program import at_least_float32
from jaxcompact._primitives.block_scan import block_scan_p, unpack_scan
from jaxcompact._primitives.tangents import has_tangent


def jvp_of_linear_scan(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Array]]:
    """dh[i] = a[i] * dh[i - 1] + (da[i] * h[i - 1] + db[i]). The init of `a` is always 1."""
    call, (states,) = unpack_scan(*primals, **params), block_scan_p.bind(*primals, **params)
    (linear,), count = call.kept, len(call.leaves)
    drive = ad.instantiate_zeros(tangents[linear])
    if call.operator.is_recurrence and has_tangent(tangents[DECAY]):
        start = call.inits[linear] if call.inits else full_position(states, 0, call.direction.axis)
        (before,) = shifted_in([states], [start], call.direction)
        wide = at_least_float32(before.dtype)  # for the sum that transposes a broadcast
        product = tangents[DECAY].astype(wide) * _unless_reset(call, before).astype(wide)
        by_decay = _unless_reset(call, product.astype(before.dtype))
        drive = by_decay + drive if has_tangent(tangents[linear]) else by_decay
    leaves, inits = _replacing(call.leaves, linear, drive), []
    if call.direction.exclusive or (call.inits and has_tangent(tangents[count + linear])):
        inits = _replacing(call.inits, linear, ad.instantiate_zeros(tangents[count + linear]))
    return [states], block_scan_p.apply(*leaves, *inits, **params)


def transpose_linear_scan(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    operator, (cotangent, *_) = params["operator"], cotangents
    linear, count = operator.linear_leaf, len(operator.dtypes)
    wanted = [k for k, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if params["kept"] != (linear,) or any(k % count != linear for k in wanted):
        raise NotImplementedError(
            f"A scan with {operator} is not known to be linear. Use jax.vjp, not linear_transpose."
        )
    if isinstance(cotangent, ad.Zero):
        return [None for _ in operands]
    call = unpack_scan(*_replacing(operands, linear, cotangent), **params)
    to_leaf, to_init = (_transpose_sum if operator.is_sum else _transpose_recurrence)(call, params)
    found = {linear: to_leaf, count + linear: to_init}
    return [found[k] if k in wanted else None for k in range(len(operands))]


def _transpose_sum(call: BlockScan, params: dict[str, Any]) -> tuple[Array, Array]:
    """The cotangents of the leaf and the init. `call` has the result's cotangent as its leaf."""
    (cotangent,), axis = call.leaves, call.direction.axis
    inits = [full_position(cotangent, 0, axis)] if call.direction.exclusive else []
    (to_leaf,) = block_scan_p.apply(
        cotangent, *inits, **_backwards(params, call.direction.exclusive)
    )
    # The init is a term of every result, so its cotangent is the sum of theirs.
    to_init = cotangent.sum(axis, at_least_float32(cotangent.dtype), keepdims=True)
    return to_leaf, to_init.astype(cotangent.dtype)


def _transpose_recurrence(call: BlockScan, params: dict[str, Any]) -> tuple[Array, Array]:
    """Scans in reverse, with position i using the decay and the reset flag of position i + 1."""
    (linear,), (axis, reverse, exclusive) = call.kept, call.direction
    back = Direction(axis, not reverse)

    def of_the_next(x: Array) -> Array:
        if exclusive or x.shape[axis] == 1:  # An exclusive scan has shifted them already.
            return x
        return shifted_in([x], [full_position(x, 0, axis)], back)[0]

    leaves = [x if k == linear else of_the_next(x) for k, x in enumerate(call.leaves)]
    (to_results,) = block_scan_p.apply(*leaves, **_backwards(params, exclusive=False))
    zero = full_position(to_results, 0, axis)
    if to_results.shape[axis] == 0:
        return to_results, zero
    if exclusive:  # The init is the first result, and each element goes into the next one.
        (to_leaf,), to_first = shifted_in([to_results], [zero], back), to_results
    else:
        to_leaf, to_first = to_results, _unless_reset(call, to_results)
    if call.operator.is_recurrence:  # A recurrence is never exclusive here.
        to_first = call.leaves[DECAY] * to_first
    return to_leaf, at_position([to_first], 0, call.direction)[0]


def _backwards(params: dict[str, Any], exclusive: bool) -> dict[str, Any]:
    axis, reverse, _ = params["direction"]
    return params | {"direction": Direction(axis, not reverse, exclusive)}


def _unless_reset(call: BlockScan, x: Array) -> Array:
    return zeroed(call.leaves[-1], [x])[0] if call.operator.has_resets else x


def _replacing(arrays: Sequence[Any], index: int, new: Array) -> list[Array]:
    return [new if k == index else x for k, x in enumerate(arrays)]
