"""Checks a scan's arguments: the function, the pytree that it combines, `init` and `resets`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.broadcasts import broadcasts_to
from jaxcompact._core.checks import check_array, check_axis, check_not_sharded, check_shardings
from jaxcompact._core.fills import check_fill, check_leaves, per_leaf
from jaxcompact._core.types import is_key, is_true
from jaxcompact._operators.directions import Leaves
from jaxcompact._scans.read_function import ScalarOperator, read_function
from jaxcompact._scans.run_scan import one_position

# If a user passes a reduction or a scan as `fn`, the error suggests this binary operator instead.
_OPERATORS = {
    name: operator
    for operator, names in {
        "jnp.add": "sum cumsum cumulative_sum",
        "jnp.multiply": "prod cumprod cumulative_prod",
        "jnp.maximum": "max amax cummax",
        "jnp.minimum": "min amin cummin",
        "jnp.fmax": "nanmax",
        "jnp.fmin": "nanmin",
        "jnp.logical_or": "any",
        "jnp.logical_and": "all",
        "jnp.logaddexp": "logsumexp cumlogsumexp",
    }.items()
    for name in names.split()
}


class Combinable(NamedTuple):
    """A scan's input: a pytree whose leaves have one length along `axis`, and its operator."""

    name: str  # the public function's name, for error messages
    argument: str  # the pytree's name in the public function's signature
    fn: Callable[[Any, Any], Any]
    tree: Any
    labelled: Sequence[tuple[str, Array]]
    axis: int

    @property
    def leaves(self) -> list[Array]:
        return [leaf for _, leaf in self.labelled]

    @property
    def is_logaddexp(self) -> bool:
        """Whether `fn` is jnp.logaddexp, whose own derivative is NaN at -inf, and imprecise."""
        is_one_array = self.tree.node_data() is None
        is_inexact = jnp.issubdtype(self.leaves[0].dtype, jnp.inexact)
        return self.fn is jnp.logaddexp and is_one_array and is_inexact

    def check_init(self, init: Any, segments: int | None = None) -> list[Array]:
        """Each leaf's init, of length 1 along the axis, or one per segment if it has full rank."""
        values, inits = per_leaf(self.name, "init", init, self.tree.unflatten(self.leaves)), []
        for (label, leaf), value in zip(self.labelled, values, strict=True):
            if value is None:
                raise ValueError(f"{self.name}: init must have a value for {label} too, got None")
            row = leaf.shape[: self.axis] + leaf.shape[self.axis + 1 :]
            if segments is None or getattr(value, "ndim", 0) != leaf.ndim:
                checked = check_fill(self.name, "init", label, value, leaf, row)
                inits.append(one_position(leaf, checked, self.axis))
                continue
            if not broadcasts_to(value.shape, shape := (segments, *row)):
                raise ValueError(
                    f"{self.name}: the init for {label} has as many axes as that, so it must have "
                    f"a row for each segment and broadcast to {shape}, got shape {value.shape}"
                )
            subject = "the axis of the segments"
            check_not_sharded(self.name, f"the init for {label}", value, [0], subject)
            rows = check_fill(self.name, "init", label, value, leaf, shape)
            inits.append(jax.vmap(lambda x, leaf=leaf: one_position(leaf, x, 0)[0])(rows))
        return inits

    def combine(self, left: Leaves, right: Leaves) -> list[Array]:
        """Calls `fn`, and checks its result."""
        name, tree = self.name, self.tree
        results, structure = jax.tree.flatten(self.fn(tree.unflatten(left), tree.unflatten(right)))
        # Treat lists and tuples as the same structure, as lax.associative_scan does.
        if _as_tuples(structure) != _as_tuples(tree):
            raise TypeError(
                f"{name}: fn must keep the structure of {self.argument}, {tree}, got {structure}"
            )
        for (label, _), argument, result in zip(self.labelled, right, results, strict=True):
            given, got = jax.typeof(argument), jax.typeof(result)
            if (got.shape, got.dtype) != (given.shape, given.dtype):
                raise TypeError(
                    f"{name}: fn must keep the shape and dtype of {label}, but it turned a slice "
                    f"of type {given.str_short()} into {got.str_short()}"
                )
        return results


def check_elements(
    name: str, argument: str, fn: Any, elems: Any, axis: Any, init: Any
) -> Combinable:
    _check_function(name, fn)
    labelled, tree = check_leaves(name, argument, elems)
    if not labelled:
        raise ValueError(f"{name}: {argument} must hold at least one array")
    first_label, first = labelled[0]
    axis = check_axis(name, first_label, axis, first.ndim)
    for label, leaf in labelled:
        if is_key(leaf):
            raise TypeError(
                f"{name}: {label} holds PRNG keys, which can't be combined. Pass their "
                "jax.random.key_data, and apply jax.random.wrap_key_data to the result."
            )
        if leaf.shape[axis : axis + 1] != (first.shape[axis],):
            raise ValueError(
                f"{name}: {label} must have length {first.shape[axis]} along axis {axis}, as "
                f"{first_label} has, got shape {leaf.shape}"
            )
    elements = Combinable(name, argument, fn, tree, labelled, axis)
    return elements if init is None else _counting_booleans(elements, init)


def _check_function(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{name}: fn must be callable, got {type(fn).__name__}")
    if _takes_a_whole_array(fn):
        operator = _OPERATORS.get(fn.__name__, "a function such as jnp.add or jnp.maximum")
        raise TypeError(
            f"{name}: fn must combine two elements, but {fn.__name__} works along an axis of one "
            f"array. Pass {operator} instead."
        )


def _takes_a_whole_array(fn: Any) -> bool:
    """Whether `fn` is a library's reduction or scan. Names can't tell: `lax.max` is binary."""
    library = str(getattr(fn, "__module__", "")).partition(".")[0]
    if library not in ("builtins", "jax", "jaxcompact", "numpy") or not hasattr(fn, "__name__"):
        return False
    if library == "builtins":
        return fn.__name__ in _OPERATORS
    try:
        return list(inspect.signature(fn).parameters)[1:2] == ["axis"]
    except ValueError:  # A compiled function may have no signature.
        return False


def _counting_booleans(elements: Combinable, init: Any) -> Combinable:
    """Casts boolean leaves that `fn` adds to a numeric init's dtype. JAX adds booleans by `or`."""
    values = per_leaf(elements.name, "init", init, elements.tree.unflatten(elements.leaves))
    for k, ((label, leaf), value) in enumerate(zip(elements.labelled, values, strict=True)):
        is_number = isinstance(value, int | float | np.generic | np.ndarray | Array)
        if leaf.dtype == jnp.bool_ and is_number and jnp.result_type(value) != jnp.bool_:
            labelled = list(elements.labelled)
            labelled[k] = label, _as_numbers(leaf, jnp.result_type(value))
            if _adds(promoted := elements._replace(labelled=labelled), k):
                elements = promoted
    return elements


_as_numbers = jax.jit(lambda x, dtype: is_true(x).astype(dtype), static_argnums=1)


def _adds(elements: Combinable, leaf: int) -> bool:
    try:
        read = read_function(elements.combine, elements.leaves, [], elements.axis)
    except (TypeError, ValueError):  # The leaf was cast to numbers, but `fn` needs booleans.
        return False
    if not isinstance(read, ScalarOperator) or read.operator.leaves_read([leaf]) != [leaf]:
        return False
    return read.operator.restricted_to([leaf]).is_sum


def _as_tuples(tree: Any) -> Any:
    node = tree.node_data()
    is_sequence = node is not None and issubclass(node[0], list | tuple)
    return tuple if is_sequence else node, [_as_tuples(child) for child in tree.children()]


def check_resets(
    name: str, resets: Any, leaves: Sequence[tuple[str, Array]], axis: int | None
) -> Array | None:
    """Checks `resets`, and returns it with leading axes that broadcast to each labelled leaf's.

    With `axis=None` the one leaf is to be flattened, and the flags may be flat already.
    """
    if resets is None:
        return None
    resets = check_array(name, "resets", resets)
    if resets.dtype != jnp.bool_:
        raise TypeError(
            f"{name}: resets must hold booleans, got {resets.dtype}. For flags of 0 and 1, pass "
            "resets != 0. For the segments' ids, pass ids != jnp.roll(ids, 1, axis), or roll by -1 "
            "in reverse."
        )
    shape = resets.shape
    if axis is None and shape == (leaves[0][1].size,):
        return resets
    if resets.ndim == 1 and axis:
        resets = jnp.expand_dims(resets, range(axis))
    for label, leaf in leaves:
        pairs = zip(resets.shape, leaf.shape, strict=False)
        is_ambiguous = axis is None and resets.ndim == 1 and leaf.ndim > 1 and shape != (1,)
        if is_ambiguous or resets.ndim > leaf.ndim or any(n not in (1, m) for n, m in pairs):
            length = leaf.size if axis is None else leaf.shape[axis]
            raise ValueError(
                f"{name}: resets must have shape ({length},), or the leading axes of {label}, "
                f"{leaf.shape}, where length 1 broadcasts. Got shape {shape}."
            )
    if axis is not None and axis < resets.ndim:
        check_shardings(name, [(label, x, [axis]) for label, x in (*leaves, ("resets", resets))])
    return resets
