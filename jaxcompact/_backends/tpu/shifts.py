"""Closes the gaps between kept elements by shifting whole arrays, inside a kernel.

Each element has an int32 tag, which is 0 if it is not kept. The tag's lowest bits are the distance
that it has to move.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu

KEPT = 1 << 30  # the highest bit below the sign


def close_gaps(tags: Array, columns: Sequence[Array], axis: int) -> tuple[Array, list[Array]]:
    """Moves each element towards position 0, by one bit of its distance at a time.

    Distances never decrease along the axis, so with the lowest bit first no two elements collide.
    """
    length = tags.shape[axis]
    for distance in powers_below(length):
        leaving = jnp.where((tags & distance) != 0, tags, 0)
        arriving = pltpu.roll(leaving, length - distance, axis)
        tags = (tags ^ leaving) | arriving
        moved = (pltpu.roll(x, length - distance, axis) for x in columns)
        columns = [jnp.where(arriving != 0, *pair) for pair in zip(moved, columns, strict=True)]
    return tags, list(columns)


def powers_below(length: int) -> list[int]:
    return [1 << bit for bit in range((length - 1).bit_length())]


def load(ref: Any, rows: Any = slice(None)) -> Array:
    """Loads as int32, since shifts and comparisons work on 32 bits."""
    return ref[rows, :].astype(jnp.int32)


def result_type(*shape: int) -> jax.ShapeDtypeStruct:
    """Inside shard_map Pallas asks how a result varies, which the primitive has settled already."""
    return jax.ShapeDtypeStruct(shape, jnp.int32, manual_axis_type=jax.sharding.ManualAxisType())


def pad_to(x: Array, *shape: int) -> Array:
    return jnp.pad(x, [(0, wanted - got) for wanted, got in zip(shape, x.shape, strict=True)])
