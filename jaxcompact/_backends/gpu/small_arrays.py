"""Turns a scan of small arrays into a block scan with a leaf for each of their numbers.

XLA splits the arrays before the kernels and joins them afterwards, as it does complex numbers.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.calls import ArrayScan, BlockScan
from jaxcompact._operators.unrolling import Unrolled


def as_block_scan(unrolled: Unrolled, call: ArrayScan) -> BlockScan:
    return _of_scalars(unrolled, call, _split(unrolled, call))


def block_scan_types(unrolled: Unrolled, call: ArrayScan) -> BlockScan:
    """`as_block_scan` for planning, when the call holds types in place of arrays."""

    def split(leaves: Sequence[Array], closed_over: Sequence[Array]) -> list[Array]:
        return _split(unrolled, dataclasses.replace(call, leaves=leaves, closed_over=closed_over))

    with jax.enable_x64(True):
        return _of_scalars(unrolled, call, jax.eval_shape(split, call.leaves, call.closed_over))


def _split(unrolled: Unrolled, call: ArrayScan) -> list[Array]:
    """A block scan's kept leaves have one shape, so theirs are broadcast."""
    rank, scalars = unrolled.batch_rank, []
    batch = np.broadcast_shapes(*(x.shape[:rank] for x in call.leaves))
    for k, x in enumerate([*call.leaves, *call.closed_over]):
        own_batch = x.shape[:rank] if k < len(call.leaves) else (1,) * rank
        for scalar in jnp.unstack(x.reshape(*own_batch, -1), axis=-1):
            scalars.append(jnp.broadcast_to(scalar, batch) if k in call.kept else scalar)
    return scalars


def _of_scalars(unrolled: Unrolled, call: ArrayScan, scalars: Sequence[Array]) -> BlockScan:
    """The block scan has only the leaves that the kept arrays read."""
    starts = list(itertools.accumulate(unrolled.components, initial=0))
    kept = [leaf for k in call.kept for leaf in range(starts[k], starts[k + 1])]
    read = unrolled.operator.leaves_read(kept)
    return BlockScan(
        unrolled.operator.restricted_to(read),
        [scalars[leaf] for leaf in read],
        [],
        call.direction,
        tuple(map(read.index, kept)),
        algorithm=call.algorithm,
    )


def as_arrays(unrolled: Unrolled, call: ArrayScan, scalars: Sequence[Array]) -> list[Array]:
    """Joins the block scan's results. An array that the batch shares comes back as one."""
    remaining, arrays = iter(scalars), []
    for k in call.kept:
        shape = call.leaves[k].shape
        joined = jnp.stack(list(itertools.islice(remaining, unrolled.components[k])), axis=-1)
        arrays.append(joined[tuple(map(slice, shape[: unrolled.batch_rank]))].reshape(shape))
    return arrays
