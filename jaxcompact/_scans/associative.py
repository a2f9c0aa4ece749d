"""A drop-in for lax.associative_scan."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from jax.typing import ArrayLike

from jaxcompact._core.checks import check_shardings
from jaxcompact._operators.directions import Direction
from jaxcompact._scans.arguments import check_elements, check_resets
from jaxcompact._scans.log_sums import running_log_sum
from jaxcompact._scans.run_scan import run_scan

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
            `elems`, each value broadcasting to its leaf's shape without `axis`.
        exclusive: whether each result leaves its own element out. The first is then `init`.
        resets: as in `cumsum`. Each segment starts from `init`, if there is one.

    Example:
        >>> def compose(f, g):  # of the maps x -> a * x + b
        ...     return f[0] * g[0], g[0] * f[1] + g[1]
        >>> decay, drive = jnp.full(4, 0.5), jnp.array([8.0, 0.0, 0.0, 1.0])
        >>> print(jaxcompact.associative_scan(compose, (decay, drive))[1])
        [8. 4. 2. 2.]
    """
    elements = check_elements(_NAME, "elems", fn, elems, axis, init)
    if exclusive and init is None:
        raise ValueError(f"{_NAME}: exclusive=True needs init=, the result for the first position")
    labelled, leaves, axis = elements.labelled, elements.leaves, elements.axis
    check_shardings(_NAME, [(label, x, [axis]) for label, x in labelled])
    flags = check_resets(_NAME, resets, labelled, axis)
    inits = [] if init is None else elements.check_init(init)
    direction = Direction(axis, bool(reverse), bool(exclusive))
    if elements.is_logaddexp:
        return cast(Tree, running_log_sum(leaves[0], flags, direction, *inits))
    return elements.tree.unflatten(run_scan(elements.combine, leaves, inits, direction, flags))
