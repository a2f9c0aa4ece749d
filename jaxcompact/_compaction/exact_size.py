"""Results of exact length, for calls without `size=`.

A new output shape costs a compilation. So the work runs at one of a few padded sizes, and the
result is trimmed afterwards.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from jaxcompact._compaction.selection import Selection, count_selected, find_shards
from jaxcompact._compaction.tile_count import Flags
from jaxcompact._core import known
from jaxcompact._core.jax_compat import Tracer
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.types import is_key, under_jit

Tree = TypeVar("Tree")

# `_run_and_trim` may pad even a tiny result to this many bytes, which costs only microseconds.
_FREE_PADDING_BYTES = 1 << 20
# `_trim` cuts an accelerator's result of up to this size on the host, which costs far less than
# compiling a slice. It slices a larger result on the device.
_HOST_TRIM_BYTES = 4 << 20


def at_exact_size(
    name: str,
    scatter_at: Callable[[Selection, int], Tree],
    mask: Array | Flags,
    row_bytes: int,
    values: Sequence[Array] = (),
    axis: int = 0,
    length: int | None = None,
) -> tuple[Tree, Array]:
    """Counts the mask's hits eagerly, and returns `scatter_at(selection, count)` and the count.

    `row_bytes` is the size of the results per hit, and their rows lie along `axis`. `mask`,
    `values` and `length` are passed to `count_selected`.
    """
    is_sharded = find_shards(mask, values, axis) is not None
    placed = values if is_sharded else ()  # Pass sharded values, so that jit runs on their devices.
    with known.computing_known((mask, placed)):
        selection, total = _count(mask, placed, axis, length)
    # If traced `values` made a concrete mask's count a tracer, count again without `values`.
    if known.is_known(mask) and not known.is_known(total):
        with known.computing_known(mask):
            _, total = _count(mask, (), axis, length)
    # Move concrete counts to the host, since shard_map can't close over arrays on a mesh. jit would
    # fetch them itself, to make constants of them, but on a GPU a transfer guard forbids that.
    becomes_a_constant = known.inside_shard_map() or (under_jit() and not is_sharded)
    if becomes_a_constant and known.is_known(selection):
        selection, total = jax.device_get((selection, total))
    run = functools.partial(scatter_at, selection)
    return _run_and_trim(name, run, total, selection.length, row_bytes, axis), total


@functools.partial(inlined_jit, static_argnames=("axis", "length"), keep_unused=True)
def _count(
    mask: Array | Flags, values: Sequence[Array], axis: int, length: int | None
) -> tuple[Selection, Array]:
    selection = count_selected(mask, values, axis, length, separately=True)
    return selection, selection.total


def _run_and_trim(
    name: str, run: Callable[[int], Tree], total: Array, length: int, row_bytes: int, axis: int
) -> Tree:
    if known.assuming_sizes.value and not known.is_known(total):
        return run(length)
    count = known.read_count(name, total)
    if under_jit():  # Use the exact size: padding only saves compilations, and jit compiles anyway.
        return run(count)
    free = _FREE_PADDING_BYTES // max(row_bytes, 1)
    next_power_of_two = 1 << (count - 1).bit_length()
    capacity = min(length, max(free, next_power_of_two))
    return jax.tree.map(lambda padded: _trim(padded, count, axis), run(capacity))


def _trim(padded: Array, count: int, axis: int) -> Array:
    if padded.shape[axis] == count:
        return padded
    if not _suits_the_host(padded):
        return lax.slice_in_dim(padded, 0, count, axis=axis)
    kept = jax.device_get(padded)[(slice(None),) * axis + (slice(count),)]
    if 2 * count < padded.shape[axis]:
        kept = np.array(kept)  # Copy, since on a CPU a view would keep the padded buffer alive.
    return jax.device_put(kept, padded.sharding if padded.committed else None)


def _suits_the_host(x: Any) -> bool:
    if isinstance(x, Tracer) or is_key(x) or len(x.sharding.device_set) > 1:
        return False
    (device,) = x.sharding.device_set
    return device.platform == "cpu" or x.nbytes <= _HOST_TRIM_BYTES
