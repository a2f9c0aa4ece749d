"""Moves 8- and 16-bit floats as integers, to keep NaNs' bits, but differentiates them as floats.

A `custom_jvp` would not do: `jet` ignores those, and `linear_transpose` fails on their bit casts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxcompact._core.broadcasts import batched_like, via_float32
from jaxcompact._core.jax_compat import mlir, register_batching
from jaxcompact._core.rules import batch_at, first_operand_primitive
from jaxcompact._core.types import as_bits, is_narrow_float, view

Mover = Callable[..., Array]


def move_exactly(move: Mover, *operands: Array) -> Array:
    """`move(*operands)`, bit for bit. `move` must only copy elements, and close over no array."""
    plain = move(*operands)
    return in_place_of(plain, move, *operands) if is_narrow_float(plain) else plain


def copy_exactly(copy: Mover, x: Array, *indices: Array) -> Array:
    """`move_exactly` for a move that may duplicate elements. Its gradient sums in float32."""
    plain = via_float32(lambda x: copy(x, *indices), x)
    return in_place_of(plain, copy, x, *indices) if is_narrow_float(plain) else plain


def in_place_of(plain: Array, move: Mover, *operands: Array) -> Array:
    """`move(*operands)`, bit for bit, with the derivatives of `plain`, which is equal to it."""
    return exact_p.bind(plain, *operands, move=move)


def _move_bits(plain: Array, *operands: Array, move: Mover) -> Array:
    """Only derivatives need the value of `plain`, so XLA drops its computation."""
    return view(move(*map(as_bits, operands)), plain.dtype)


def _batch(operands: Sequence[Array], dims: Sequence[int | None], move: Mover) -> tuple[Array, int]:
    # Give `plain` the batch axis. It may lack one, since vmap leaves an empty constant unbatched.
    plain, *_ = batch_at(0, operands, dims)
    move_each = jax.vmap(move, tuple(dims[1:]), axis_size=plain.shape[0])
    return exact_p.bind(plain, *operands[1:], move=move_each), 0


exact_p = first_operand_primitive("exact", _move_bits)
mlir.register_lowering(exact_p, mlir.lower_fun(_move_bits, multiple_results=False))
register_batching(exact_p, _batch)


def take(x: Array, indices: Array, axis: int = 0, **promises: Any) -> Array:
    """A bit-exact gather. `promises`, such as `unique_indices`, also reach its gradient."""

    def gather(x: Array, indices: Array) -> Array:
        chosen = batched_like(indices, x).at[(*[slice(None)] * axis, indices)]
        return chosen.get(mode="promise_in_bounds", wrap_negative_indices=False, **promises)

    # Even unique indices duplicate elements, if vmap gives them a batch that shares `x`.
    return copy_exactly(gather, x, indices)
