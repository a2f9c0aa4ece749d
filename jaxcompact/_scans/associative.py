"""A drop-in for lax.associative_scan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._checks.arrays import check_axis
from jaxcompact._checks.fills import check_fill, per_leaf
from jaxcompact._checks.resets import check_resets
from jaxcompact._checks.shardings import check_shardings
from jaxcompact._checks.values import check_leaves
from jaxcompact._core.directions import Direction
from jaxcompact._scans.cumulative import cumlogsumexp
from jaxcompact._scans.run_scan import one_position, run_scan

Tree = TypeVar("Tree")
_NAME = "associative_scan"


def associative_scan(
    fn: Callable[[Tree, Tree], Tree],
    elems: Tree,
    reverse: bool = False,
    axis: int = 0,
    *,
    init: Any = None,
    exclusive: bool = False,
    resets: ArrayLike | None = None,
) -> Tree:
    """The running combination of `elems` by an associative `fn`, like `lax.associative_scan`.

    Args:
        fn: combines two pytrees like `elems`, position by position along `axis`, keeping their
            structure, shapes and dtypes. It need not commute or have an identity. Its first
            argument is the one that comes earlier in the scan's direction.
        elems: a pytree of arrays with one length along `axis`.
        reverse: whether to scan from the end.
        axis: the axis to scan along.
        init: an element that is combined once, on the left: a scalar or a pytree prefix of
            `elems`, each part broadcasting to its leaf's shape without `axis`.
        exclusive: whether each result leaves its own element out. The first is then `init`.
        resets: as in `cumsum`. Each segment starts from `init`, if there is one.

    Example:
        >>> def compose(f, g):  # of the maps x -> a * x + b
        ...     return f[0] * g[0], g[0] * f[1] + g[1]
        >>> decay, drive = jnp.full(4, 0.5), jnp.array([8.0, 0.0, 0.0, 1.0])
        >>> print(jaxcompact.associative_scan(compose, (decay, drive))[1])
        [8. 4. 2. 2.]
    """
    if not callable(fn):
        raise TypeError(f"{_NAME}: fn must be callable, got {type(fn).__name__}")
    if exclusive and init is None:
        raise ValueError(f"{_NAME}: exclusive=True needs init=, the result for the first position")
    labelled, tree = check_leaves(_NAME, "elems", elems)
    if not labelled:
        raise ValueError(f"{_NAME}: elems must hold at least one array")
    labels, leaves = zip(*labelled, strict=True)
    axis = check_axis(_NAME, labels[0], axis, leaves[0].ndim)
    length = leaves[0].shape[axis]
    for label, leaf in labelled:
        if leaf.shape[axis : axis + 1] != (length,):
            raise ValueError(
                f"{_NAME}: {label} must have length {length} along axis {axis}, as {labels[0]} "
                f"has, got shape {leaf.shape}"
            )
    check_shardings(_NAME, [(label, x, [axis]) for label, x in labelled])

    flags = check_resets(_NAME, resets, labelled, axis)
    is_floats = isinstance(elems, Array | np.ndarray) and jnp.issubdtype(elems.dtype, jnp.floating)
    if fn is jnp.logaddexp and init is None and is_floats:
        # cumlogsumexp's derivative stays right where rounding absorbs terms, as in -1e9 + log(4).
        return cast(Tree, cumlogsumexp(leaves[0], axis, reverse, resets=resets))
    inits = []
    if init is not None:
        for (label, leaf), part in zip(labelled, per_leaf(_NAME, "init", init, elems), strict=True):
            if part is None:
                raise ValueError(f"{_NAME}: init must have a value for {label} too, got None")
            row = leaf.shape[:axis] + leaf.shape[axis + 1 :]
            checked = check_fill(_NAME, "init", label, part, leaf, row)
            inits.append(one_position(leaf, checked, axis))
    combine = functools.partial(_combine_checked, fn, tree, labels)
    direction = Direction(axis, bool(reverse), bool(exclusive))
    return jax.tree.unflatten(tree, run_scan(combine, list(leaves), inits, direction, flags))


def _combine_checked(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    labels: Sequence[str],
    left: Sequence[Array],
    right: Sequence[Array],
) -> list[Array]:
    results, structure = jax.tree.flatten(fn(tree.unflatten(left), tree.unflatten(right)))
    # As in JAX, a list may stand for a tuple.
    if _as_tuples(structure) != _as_tuples(tree):
        raise TypeError(f"{_NAME}: fn must keep the structure of elems, {tree}, got {structure}")
    for label, argument, result in zip(labels, right, results, strict=True):
        given, got = jax.typeof(argument), jax.typeof(result)
        if (got.shape, got.dtype) != (given.shape, given.dtype):
            raise TypeError(
                f"{_NAME}: fn must keep the shape and dtype of {label}, but it turned a slice of "
                f"type {given.str_short()} into {got.str_short()}"
            )
    return results


def _as_tuples(tree: Any) -> Any:
    node = tree.node_data()
    is_sequence = node is not None and issubclass(node[0], list | tuple)
    return tuple if is_sequence else node, [_as_tuples(child) for child in tree.children()]
