"""Scans by XLA's built-in operations, or by a tree of elementwise ones."""

from collections.abc import Sequence

from jax import Array, lax

from jaxcompact._backends.calls import BlockScan
from jaxcompact._core.directions import start_from_init
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.tree_scan import scan_operator_by_tree, scan_widened


def prefix_sum(x: Array) -> Array:
    """Sums along the last axis. lax.cumsum would become a serial loop when exported for a GPU."""
    batch, length = x.ndim - 1, x.shape[-1]
    if length == 0:
        return x
    window, padding = (1,) * batch + (length,), [(0, 0)] * batch + [(length - 1, 0)]
    return lax.reduce_window(x, x.dtype.type(0), lax.add, window, (1,) * x.ndim, padding)


def sum_counts(call: BlockScan) -> list[Array]:
    """The second step of a compaction."""
    return [prefix_sum(call.leaves[0])]


def named_scan(call: BlockScan) -> list[Array]:
    axis, reverse, _ = call.direction

    def scan(operator: Operator, leaves: Sequence[Array], inits: Sequence[Array]) -> list[Array]:
        assert operator.scan_in_jax is not None
        (leaf,) = start_from_init(operator.combine, leaves, inits, call.direction)
        return [operator.scan_in_jax(leaf, axis, reverse)]

    return scan_widened(scan, call.operator, call.leaves, call.inits)


def tree_scan(call: BlockScan) -> list[Array]:
    scanned = scan_operator_by_tree(call.operator, call.leaves, call.inits, call.direction)
    return call.only_kept(scanned)
