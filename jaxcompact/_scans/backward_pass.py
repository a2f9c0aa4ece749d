"""A scan's backward pass, and its form as one serial recurrence that reads each array once.

A leaf's *adjoint* is the gradient in its result at one position. A step of the recurrence takes the
adjoints at position i, and the operator's two arguments there: the results at i - 1 and the
elements at i. It gives the gradient in those elements, and the adjoints at i - 1.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._core.plans import Call, Decomposition, Plan
from jaxcompact._core.rules import Tangents
from jaxcompact._operators.directions import Leaves, at_position
from jaxcompact._operators.operator import NamedScan, Operator, cutting_product
from jaxcompact._operators.reader import read_on_scalars
from jaxcompact._scans.description import BlockScan
from jaxcompact._scans.tangents import chooses, has_scalar_slopes


class BackwardStep(NamedTuple):
    """A step as an operator, which is not associative. Its leaves are, in order:

    - An adjoint for each of `carried`. Its element is that result's cotangent at i - 1.
    - The scan's results at i - 1, which pass through.
    - The scan's elements at i. The step's results for the `varied` ones are their gradients.
    """

    operator: Operator
    carried: tuple[int, ...]  # the scan's leaves that have an adjoint
    varied: tuple[int, ...]  # the scan's leaves that have a gradient

    @property
    def first_element(self) -> int:
        """The index of the scan's first element among the step's leaves."""
        return (len(self.operator.dtypes) + len(self.carried)) // 2

    @property
    def gradients(self) -> tuple[int, ...]:
        """The indices of the gradients among the step's results."""
        return tuple(self.first_element + k for k in self.varied)

    def run(self, adjoints: Leaves, arguments: Leaves) -> tuple[list[Array], list[Array]]:
        """The earlier adjoints and the gradients, which all have the shape of `adjoints`."""
        right = [jnp.broadcast_to(x, adjoints[0].shape) for x in arguments]
        results = self.operator.by_steps([*adjoints, *right[len(adjoints) :]], right)
        return results[: len(adjoints)], [results[k] for k in self.gradients]


@dataclasses.dataclass(frozen=True)
class BackwardPass(Call):
    """Returns the gradients in the `varied` leaves and inits of an inclusive scan of scalars."""

    scan: BlockScan
    results: Leaves  # one for each leaf; any that the operator doesn't read again is a stand-in
    cotangents: Mapping[int, Array]  # those of the scan's kept leaves, in their order
    varied: tuple[int, ...]  # indices in the scan's leaves followed by its inits
    # The linear map that this call transposes: `push_forward(scan, results, tangents)`.
    push_forward: Callable[[BlockScan, Leaves, Tangents], list[Array]]

    def portable_plan(self) -> Plan["BackwardPass"]:
        return Decomposition(BackwardPass.by_transposing, "scans in reverse")

    def by_transposing(self) -> list[Array]:
        def push_forward(*tangents: Array) -> list[Array]:
            varied = dict(zip(self.varied, tangents, strict=True))
            return self.push_forward(self.scan, self.results, varied)

        primals = [*self.scan.leaves, *self.scan.inits]
        transposed = jax.linear_transpose(push_forward, *(primals[k] for k in self.varied))
        return list(transposed(list(self.cotangents.values())))

    @property
    def length(self) -> int:
        return self.scan.shape[self.scan.direction.axis]

    @property
    def sums_a_gradient(self) -> bool:
        """Whether a leaf that has a gradient is broadcast, as a shared decay is."""
        leaves = (x for k, x in enumerate(self.scan.leaves) if k in self.varied)
        return any(x.shape != self.scan.shape for x in leaves)

    @property
    def step(self) -> BackwardStep | None:
        """None if the pass has no serial form."""
        operator = self.scan.operator
        if self.length < 2 or min(self.varied) >= len(self.scan.leaves):
            return None  # No step has a gradient to write.
        # Half floats would be rounded at every step. And JAX would differentiate the select in a
        # cut recurrence, which gives a decay of 0 no gradient.
        if operator.has_half_floats or operator.named is NamedScan.CUT_RECURRENCE:
            return None
        return _backward_step(operator, self.scan.kept, self.varied)

    def arguments(self, step: BackwardStep) -> list[Array]:
        """The arrays that hold the step's leaves. A missing cotangent is a zero that broadcasts."""
        zero = lambda k: jnp.zeros((1,) * len(self.scan.shape), self.scan.operator.dtypes[k])
        cotangents = (self.cotangents[k] if k in self.cotangents else zero(k) for k in step.carried)
        return [*cotangents, *self.results, *self.scan.leaves]

    def last_adjoints(self, step: BackwardStep) -> list[Array]:
        cotangents = self.arguments(step)[: len(step.carried)]
        return at_position(cotangents, 0, self.scan.direction.opposite)

    def finish(self, step: BackwardStep, adjoints: Leaves, gradients: Leaves) -> list[Array]:
        """The call's results, from the first position's adjoints and the others' gradients."""
        scan, (axis, reverse, _) = self.scan, self.scan.direction
        if scan.inits:
            zeros = map(jnp.zeros_like, adjoints)
            elements = at_position(scan.leaves, 0, scan.direction)
            adjoints, firsts = step.run(adjoints, [*zeros, *scan.inits, *elements])
        by_leaf = dict(zip(step.carried, adjoints, strict=True))
        if not scan.inits:  # The first elements are then the first results.
            zero = lambda k: jnp.zeros_like(adjoints[0], scan.operator.dtypes[k])
            firsts = [by_leaf[k] if k in by_leaf else zero(k) for k in step.varied]
        position = self.length - 1 if reverse else 0
        update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=position, axis=axis)
        # The barrier keeps the updates in place. XLA would fuse them into each of their readers.
        whole = lax.optimization_barrier(list(map(update, gradients, firsts)))
        found = dict(zip(step.varied, whole, strict=True))
        found |= {len(scan.leaves) + k: adjoint for k, adjoint in by_leaf.items()}
        primals = [*scan.leaves, *scan.inits]
        return [_summed_to(found[k], primals[k].shape) for k in self.varied]


def _summed_to(x: Array, shape: Sequence[int]) -> Array:
    return x.sum([k for k, length in enumerate(shape) if length != x.shape[k]], keepdims=True)


@functools.lru_cache(maxsize=256)
def _backward_step(
    operator: Operator, kept: tuple[int, ...], varied: tuple[int, ...]
) -> BackwardStep | None:
    count, dtypes = len(operator.dtypes), operator.dtypes
    with_gradients = tuple(k for k in varied if k < count)
    carried = tuple(operator.with_tangents(operator.leaves_carried(kept), varied))

    def step(later: Leaves, own: Leaves) -> list[Array]:
        cotangents, before, elements = own[: len(carried)], own[-2 * count : -count], own[-count:]

        def combine(left: dict[int, Array], right: dict[int, Array]) -> list[Array]:
            results = operator.combine(
                [left.get(k, x) for k, x in enumerate(before)],
                [right.get(k, x) for k, x in enumerate(elements)],
            )
            return [results[k] for k in carried]

        primals = {k: before[k] for k in carried}, {k: elements[k] for k in with_gradients}
        to_left, to_right = jax.vjp(combine, *primals)[1](list(later[: len(carried)]))
        if chooses(operator) and has_scalar_slopes(operator):
            of_left = functools.partial(combine, right={})
            adjoint_of = dict(zip(carried, later, strict=False))
            to_left = _pull_back_by_slopes(operator, of_left, primals[0], adjoint_of)
        pairs = zip(carried, cotangents, strict=True)
        adjoints = [to_left[k] + cotangent if k in kept else to_left[k] for k, cotangent in pairs]
        return [*adjoints, *before, *(to_right.get(k, x) for k, x in enumerate(elements))]

    reading = read_on_scalars(step, [*(dtypes[k] for k in carried), *dtypes, *dtypes])
    if isinstance(reading, str):
        return None
    return BackwardStep(reading.operator, carried, with_gradients)


def _pull_back_by_slopes(
    operator: Operator,
    combine: Callable[[dict[int, Array]], list[Array]],
    before: dict[int, Array],
    adjoints: dict[int, Array],
) -> dict[int, Array]:
    """The earlier adjoints. Unlike `jax.vjp`, it lets no NaN through a slope of 0."""
    earlier = {}
    for leaf, x in before.items():
        _, slopes = jax.jvp(combine, ({leaf: x},), ({leaf: jnp.ones_like(x)},))
        pairs = zip(adjoints, slopes, strict=True)
        readers = ((k, slope) for k, slope in pairs if leaf in operator.left_leaves_read(k))
        terms = [_as_gradient(cutting_product(slope, adjoints[k]), x) for k, slope in readers]
        earlier[leaf] = functools.reduce(lax.add, terms) if terms else jnp.zeros_like(x)
    return earlier


def _as_gradient(term: Array, x: Array) -> Array:
    """A real `x` takes the real part of a term that comes from a complex leaf."""
    return (term if x.dtype.kind == "c" else term.real).astype(x.dtype)
