"""Block scan: step two of a compaction (tile counts to offsets), and any scan of scalars.

Its operands are the leaves, and then any inits. Its results are the `kept` leaves, which have one
shape; the others broadcast to that. The direction's axis is counted from the end, so that it stays
the same when a batch axis is put before it.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from jax import Array

from jaxcompact._backends.calls import BlockScan
from jaxcompact._core.directions import Direction
from jaxcompact._core.jax_compat import ShapedArray, register_batching
from jaxcompact._core.producers import Producer, memory_order
from jaxcompact._operators.operator import Operator
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.rules import Narrowed, batch_at, drop_unused_results

Entry = TypeVar("Entry")


def block_scan(
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
    kept: Iterable[int] | None = None,
    **params: Any,
) -> list[Array]:
    """Scans, and returns the `kept` leaves, by default all. An init is one position of its leaf.

    Leaves of one shape are scanned together, each group with just the leaves that it reads.
    """
    kept = list(range(len(leaves)) if kept is None else kept)
    params["direction"] = direction._replace(axis=direction.axis - leaves[0].ndim)
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for leaf in kept:
        by_shape.setdefault(leaves[leaf].shape, []).append(leaf)
    results: dict[int, Array] = {}
    for group in by_shape.values():
        operands, own = _only_for(group, operator, [*leaves, *inits])
        results.update(zip(group, block_scan_p.apply(*operands, **own, **params), strict=True))
    return [results[leaf] for leaf in kept]


def _only_for(
    kept: Sequence[int], operator: Operator, operands: Sequence[Entry]
) -> tuple[list[Entry], dict[str, Any]]:
    """The operands that a scan of the `kept` leaves needs, and the parameters for that scan."""
    read, count = operator.leaves_read(kept), len(operator.dtypes)
    indices = {leaf: index for index, leaf in enumerate(read)}
    needed = [x for k, x in enumerate(operands) if k % count in indices]
    return needed, {
        "operator": operator.restricted_to(read),
        "kept": tuple(indices[k] for k in kept),
    }


def unpack_scan(
    *operands: Any, operator: Operator, direction: Direction, kept: tuple[int, ...], **_: Any
) -> BlockScan:
    count = len(operator.dtypes)
    from_the_start = direction._replace(axis=direction.axis + operands[0].ndim)
    return BlockScan(operator, operands[:count], operands[count:], from_the_start, kept)


def _abstract_eval(*avals: ShapedArray, kept: tuple[int, ...], **_: Any) -> list[ShapedArray]:
    return [avals[leaf].update(weak_type=False) for leaf in kept]


def _batch(
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    operator: Operator,
    kept: tuple[int, ...],
    **params: Any,
) -> tuple[list[Array], list[int | None]]:
    """Results that depend on no batched operand stay unbatched, such as a shared decay."""
    batched = {k % len(operator.dtypes) for k, dim in enumerate(dims) if dim is not None}
    reached = [k for k in kept if k in batched or not batched.isdisjoint(operator.leaves_read([k]))]
    results: dict[int, tuple[Array, int | None]] = {}
    if others := sorted(set(kept) - set(reached)):
        some, own = _only_for(others, operator, operands)
        outs = block_scan_p.bind(*some, **own, **params)
        results |= {leaf: (out, None) for leaf, out in zip(others, outs, strict=True)}
    if reached:
        pairs, own = _only_for(reached, operator, list(zip(operands, dims, strict=True)))
        arrays, axes = zip(*pairs, strict=True)
        outs, batch_axis = _bind_batched(arrays, axes, **own, **params)
        results |= {leaf: (out, batch_axis) for leaf, out in zip(reached, outs, strict=True)}
    return [results[leaf][0] for leaf in kept], [results[leaf][1] for leaf in kept]


def _bind_batched(
    operands: Sequence[Array], dims: Sequence[int | None], *, direction: Direction, **params: Any
) -> tuple[list[Array], int]:
    """Leaves the batch axis where it is, since a transpose can cost more than the scan.

    JAX's own rules move a batch axis only to the front. So if the operands' batch axes differ, the
    highest index is the one that matches memory, and XLA cancels the other operands' transposes.
    """
    batch_axis, rank = max(
        (d, x.ndim) for x, d in zip(operands, dims, strict=True) if d is not None
    )
    if batch_axis >= rank + direction.axis:  # The batch axis comes after the scanned one.
        direction = direction._replace(axis=direction.axis - 1)
    operator = params["operator"]
    count = len(operator.dtypes)
    whole = {*params["kept"], *(k % count for k, dim in enumerate(dims) if dim is not None)}
    # A leaf needs the batch axis too if its own result varies along it.
    shared = {
        k for k in range(count) if k not in whole and whole.isdisjoint(operator.leaves_read([k]))
    }
    broadcasting = {k for k in range(len(operands)) if k % count in shared}
    batched = batch_at(batch_axis, operands, dims, broadcasting)
    return block_scan_p.bind(*batched, direction=direction, **params), batch_axis


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    return Narrowed(
        *_only_for(list(itertools.compress(params["kept"], used)), params["operator"], indices)
    )


def _inspect(producers: Sequence[Producer], *, operator: Operator, **_: Any) -> dict[str, Any]:
    return {"memory_order": memory_order(producers[: len(operator.dtypes)])}


block_scan_p = PlannedPrimitive("block_scan", _abstract_eval, unpack_scan, inspect=_inspect)
register_batching(block_scan_p, _batch)
drop_unused_results(block_scan_p, _narrow)
