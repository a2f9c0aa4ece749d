"""Checks a user's associative function, the pytree that it combines, and its init."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxcompact._checks.arrays import check_axis
from jaxcompact._checks.fills import check_fill, per_leaf
from jaxcompact._checks.values import check_leaves
from jaxcompact._scans.run_scan import one_position


class Combinable(NamedTuple):
    """A pytree whose leaves have one length along `axis`, and the function that combines two."""

    name: str  # of the public function, for errors
    argument: str  # the pytree's name there
    fn: Callable[[Any, Any], Any]
    tree: Any
    labelled: Sequence[tuple[str, Array]]
    axis: int

    @property
    def leaves(self) -> list[Array]:
        return [leaf for _, leaf in self.labelled]

    def check_init(self, init: Any) -> list[Array]:
        """One position for each leaf."""
        parts, inits = per_leaf(self.name, "init", init, self.tree.unflatten(self.leaves)), []
        for (label, leaf), part in zip(self.labelled, parts, strict=True):
            if part is None:
                raise ValueError(f"{self.name}: init must have a value for {label} too, got None")
            row = leaf.shape[: self.axis] + leaf.shape[self.axis + 1 :]
            checked = check_fill(self.name, "init", label, part, leaf, row)
            inits.append(one_position(leaf, checked, self.axis))
        return inits

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """Calls `fn`, and checks its result."""
        name, tree = self.name, self.tree
        results, structure = jax.tree.flatten(self.fn(tree.unflatten(left), tree.unflatten(right)))
        # As in JAX, a list may stand for a tuple.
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


def check_elements(name: str, argument: str, fn: Any, elems: Any, axis: Any) -> Combinable:
    if not callable(fn):
        raise TypeError(f"{name}: fn must be callable, got {type(fn).__name__}")
    labelled, tree = check_leaves(name, argument, elems)
    if not labelled:
        raise ValueError(f"{name}: {argument} must hold at least one array")
    first_label, first = labelled[0]
    axis = check_axis(name, first_label, axis, first.ndim)
    for label, leaf in labelled:
        if leaf.shape[axis : axis + 1] != (first.shape[axis],):
            raise ValueError(
                f"{name}: {label} must have length {first.shape[axis]} along axis {axis}, as "
                f"{first_label} has, got shape {leaf.shape}"
            )
    return Combinable(name, argument, fn, tree, labelled, axis)


def _as_tuples(tree: Any) -> Any:
    node = tree.node_data()
    is_sequence = node is not None and issubclass(node[0], list | tuple)
    return tuple if is_sequence else node, [_as_tuples(child) for child in tree.children()]
