"""The custom call that stands for a primitive, and the callback that replaces it in XLA.

XLA may call back on any thread, and after the user's contexts have ended. So the callback takes
its settings from the `SplitCall` that was made while JAX lowered the call.
"""

import contextvars
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, use_abstract_mesh

from jaxcompact._core import jax_compat
from jaxcompact._core.auto_mesh.splits import WORKING, Labels, Split
from jaxcompact._core.jax_compat import ShapedArray, core, mlir
from jaxcompact._core.plans import in_a_plan
from jaxcompact._core.shards import DEVICES, OwnShard
from jaxcompact._core.types import NO_MESH, ceil_div, x64_if_needed

Run = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class SplitCall:
    """A call for XLA to partition. `types` and `labels` list the operands, then the results."""

    name: str  # a hash of what the call computes, for the compilation cache
    types: Sequence[ShapedArray]
    labels: Sequence[Labels]
    # As many devices as XLA shards over. Any will do, since only their number matters.
    devices: tuple[Any, ...]
    # False inside a shard_map over only some mesh axes, where XLA renumbers each group's devices.
    # The callback then can neither tell which shard it holds nor address another device.
    knows_its_devices: bool
    # `run(shard, operands, result types)` is the code for one device. `shard` is that device's
    # `OwnShard` if the axis that the call scans or searches is sharded, and otherwise None.
    run: Run
    # `can_exchange(n)` says whether `run` still works if the scanned axis is cut into n shards.
    can_exchange: Callable[[int], bool]


def bind_split_call(call: SplitCall, *operands: Array) -> list[Array]:
    return _split_call_p.bind(*operands, call=call)


def has_partitioning_callbacks(lowered: jax.stages.Lowered) -> bool:
    return f'backend_config = "{_split_call_p.name}' in lowered.as_text()


def _lower_split_call(ctx: mlir.LoweringRuleContext, *operands: Any, call: SplitCall) -> Any:
    count = len(operands)
    # Hand XLA's callback a copy of this context, since `explain` logs plans in a context variable.
    partition = functools.partial(_partition, call, contextvars.copy_context())

    def result_shardings(_: Any, proposed: Sequence[Any], __: Any) -> tuple[Any, ...]:
        """The results' shardings, for XLA's older partitioner. Shardy uses `_rule` instead."""
        return _shardings(call, _choose_split(call, proposed), proposed)[count:]

    callbacks = partition, result_shardings
    name = f"{_split_call_p.name}_{call.name}"
    with x64_if_needed(*(aval.dtype for aval in call.types)):
        return jax_compat.lower_custom_partitioning(
            ctx, operands, name, call.devices, _rule(call), *callbacks
        )


def _rule(call: SplitCall) -> list[list[str]]:
    """A name for each axis of each array. Shardy propagates shardings between equal names."""
    known = list(dict.fromkeys(label for labels in call.labels for label in labels))
    return [
        [
            f"whole{k}_{axis}" if label is None else f"split{known.index(label)}"
            for axis, label in enumerate(labels)
        ]
        for k, labels in enumerate(call.labels)
    ]


def _partition(
    call: SplitCall,
    context: contextvars.Context,
    _: Any,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    split, count = _choose_split(call, [*operands, *results]), len(operands)
    shardings = _shardings(call, split, [*operands, *results])
    types = tuple(
        ShapedArray(map(ceil_div, aval.shape, map(split.count, labels)), aval.dtype)
        for aval, labels in zip(call.types[count:], call.labels[count:], strict=True)
    )
    run = functools.partial(_on_one_device, call, split, types)
    lower = lambda ctx, *shards: context.copy().run(_lower_shard, run, ctx, *shards)
    bind = lambda *shards: tuple(_shard_p.bind(*shards, lower=lower, types=types))
    return AbstractMesh((split.devices,), (DEVICES,)), bind, shardings[count:], shardings[:count]


def _choose_split(call: SplitCall, proposed: Sequence[Any]) -> Split:
    """Prefers the shardings that XLA proposes for the larger arrays, so that those don't move."""
    size = lambda k: math.prod(call.types[k].shape) * call.types[k].dtype.itemsize
    largest_first = sorted(range(len(proposed)), key=size, reverse=True)
    proposals = (_proposals(call, call.labels[k], proposed[k]).items() for k in largest_first)
    return Split.following(len(call.devices), call.labels, itertools.chain(*proposals))


def _proposals(call: SplitCall, labels: Labels, array: Any) -> dict[Hashable, np.ndarray]:
    """For each label, each device's shard under one array's proposed sharding, if it is allowed."""
    shards = dict(zip(labels, _shard_indices(array, len(call.devices)), strict=True))
    shards.pop(None, None)
    lengths, count = dict(zip(labels, array.shape, strict=True)), lambda k: int(shards[k].max()) + 1
    if WORKING in shards and not (call.knows_its_devices and call.can_exchange(count(WORKING))):
        pieces, piece = count(WORKING), shards.pop(WORKING)
        # The scanned axis can't be sharded here. If the result has that axis too, cut a batch axis
        # `pieces` times finer instead, so that the same devices still share the work.
        divisible = [k for k in shards if lengths[k] % (count(k) * pieces) == 0]
        if divisible and WORKING in call.labels[-1]:
            shards[divisible[0]] = shards[divisible[0]] * pieces + piece
    return {k: shards[k] for k in shards if call.knows_its_devices or lengths[k] % count(k) == 0}


def _shard_indices(array: Any, devices: int) -> np.ndarray:
    """For each axis and each device, the index of the shard that XLA proposes for it."""
    indices = np.zeros((array.ndim, devices), int)
    if (grid := jax_compat.device_grid_of(array.sharding, array.ndim)) is not None:
        indices[:, grid.ravel()] = np.indices(grid.shape)[:-1].reshape(array.ndim, -1)
    return indices


def _shardings(call: SplitCall, split: Split, proposed: Sequence[Any]) -> tuple[Any, ...]:
    """Each array's sharding. A proposal that fits is kept, as reordering replicas moves data."""

    def sharding(labels: Labels, given: Any) -> Any:
        wanted = np.array([split.indices_of(label) for label in labels])
        fits = given is not None and np.array_equal(wanted, _shard_indices(given, split.devices))
        if fits and wanted.any():
            return given.sharding
        return jax_compat.sharding_from_grid(split.device_grid(labels), call.devices)

    return tuple(itertools.starmap(sharding, itertools.zip_longest(call.labels, proposed)))


def _on_one_device(
    call: SplitCall, split: Split, types: Sequence[Any], *shards: Array
) -> list[Array]:
    own_index = lambda label: jnp.asarray(split.indices[label], np.int32)[lax.axis_index(DEVICES)]

    def with_zero_padding(x: Array, whole: ShapedArray, labels: Labels) -> Array:
        """Zeroes the junk that XLA pads uneven shards with, which a kernel might use as offsets."""
        for axis, (label, length) in enumerate(zip(labels, whole.shape, strict=True)):
            if length % split.count(label):
                positions = lax.broadcasted_iota(np.int32, x.shape, axis)
                is_own = positions < length - own_index(label) * x.shape[axis]
                x = lax.select(is_own, x, jnp.zeros_like(x))
        return x

    shard = None
    if WORKING in split.indices:
        shard = OwnShard(NO_MESH, None, tuple(map(tuple, split.groups(WORKING).tolist())))
    return call.run(shard, list(map(with_zero_padding, shards, call.types, call.labels)), types)


@jax.disable_jit(False)
def _lower_shard(run: Run, ctx: mlir.LoweringRuleContext, *shards: Any) -> Any:
    """Lowers one device's code. As a lowering rule, its settings cover tracing and lowering."""
    given: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    x64 = x64_if_needed(*(aval.dtype for aval in given))
    with use_abstract_mesh(NO_MESH), x64, in_a_plan(True):
        avals = [ShapedArray(aval.shape, aval.dtype) for aval in given]
        plain = ctx.replace(avals_in=avals[: len(shards)], avals_out=avals[len(shards) :])
        pruned = functools.partial(jax_compat.without_dead_code, run)
        results = mlir.lower_fun(pruned)(plain, *shards)
    # Strip the source locations, since XLA copies this module without its table of stack frames,
    # and may then loop forever when it looks up a location's frame.
    jax_compat.strip_locations(ctx.module_context.module)
    return results


_split_call_p = core.Primitive("jaxcompact_split_call")
_shard_p = core.Primitive("jaxcompact_shard")
_split_call_p.multiple_results = _shard_p.multiple_results = True
_split_call_p.def_abstract_eval(
    lambda *avals, call: [ShapedArray(x.shape, x.dtype) for x in call.types[len(avals) :]]
)
_shard_p.def_abstract_eval(lambda *_, lower, types: types)
mlir.register_lowering(_split_call_p, _lower_split_call)
jax_compat.register_uncached_lowering(_shard_p, lambda *args, lower, types: lower(*args))
