"""Gathers by indices that are known to be in bounds."""

from typing import Any

from jax import Array

from jaxcompact._primitives.exact import copy_exactly, move_exactly


def take(x: Array, indices: Array, axis: int = 0, **promises: Any) -> Array:
    """`promises` are `unique_indices` or `indices_are_sorted`, which speed up the gradient."""

    def gather(x: Array, indices: Array) -> Array:
        chosen = x.at[(*[slice(None)] * axis, indices)]
        return chosen.get(mode="promise_in_bounds", wrap_negative_indices=False, **promises)

    return (move_exactly if promises.get("unique_indices") else copy_exactly)(gather, x, indices)
