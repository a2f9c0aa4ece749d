"""The description of a scan, of scalars or of arrays, and its portable plans."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import at_full_length
from jaxcompact._core.jax_compat import ShapedArray, eval_jaxpr
from jaxcompact._core.plans import Call, Plan, Refusal
from jaxcompact._core.types import is_symbolic
from jaxcompact._operators.directions import Combine, Direction, Leaves, start_from_init
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.outline import evaluate_outline
from jaxcompact._operators.precision import half_float_widening
from jaxcompact._scans.products import scan_product


@dataclasses.dataclass(frozen=True)
class BlockScan(Call):
    """Returns the scanned `kept` leaves. The axis in `direction` is never negative.

    With an operator on scalars, the kept leaves have one shape, to which the others broadcast. An
    operator on arrays has a `body`. Its scan is inclusive, and its leaves share only their length.
    """

    operator: Operator  # for an operator on arrays, the outline of `body`
    leaves: Leaves
    inits: Leaves  # empty, or one array for each leaf, of length 1 along the axis
    direction: Direction
    kept: tuple[int, ...] = (0,)
    # If the leaves are computed from transposed arrays, this lists their axes in memory order.
    memory_order: tuple[int, ...] | None = None
    body: Any = None  # the jaxpr of an operator on arrays, for leaves of length 1 along the axis
    closed_over: Sequence[Array] = ()  # the values that `body` closes over: its first arguments
    why_not_scalar: str = ""

    @property
    def is_scalar(self) -> bool:
        return self.body is None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaves[self.kept[0]].shape

    def only_kept(self, leaves: Leaves) -> list[Array]:
        return [leaves[k] for k in self.kept]

    def by_body(self, left: Leaves, right: Leaves, widened: Operator | None = None) -> list[Array]:
        """Applies `body` at each position. `widened` is its outline, in the dtypes to use."""
        axis = self.direction.axis
        run = functools.partial(eval_jaxpr, self.body, [], *self.closed_over)
        if widened is not None:
            run = functools.partial(evaluate_outline, widened, self.closed_over)
        if right[0].shape[axis] == 1:
            return run(*left, *right)

        def at_one_position(*arguments: Array) -> list[Array]:
            results = run(*(jnp.expand_dims(x, axis) for x in arguments))
            return [x.squeeze(axis) for x in results]

        return jax.vmap(at_one_position, axis, axis)(*left, *right)

    def by_tree(self) -> list[Array]:
        """The scan by `lax.associative_scan`, which every JAX transformation supports."""
        if not self.is_scalar:
            return self.only_kept(self._by_tree_of_bodies())
        return self.by_widened(lambda wide, *arguments: scan_by_tree(wide.combine, *arguments))

    def _by_tree_of_bodies(self) -> list[Array]:
        """Moves the positions to the front once, where `by_body` would do so on every level.

        For a GPU, JAX 0.11.2 aborts on a matrix product whose operands vmap has both transposed.
        """
        axis = self.direction.axis
        in_front = [jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1) for x in self.leaves]
        scanned = scan_by_tree(
            jax.vmap(self.by_body), in_front, [], self.direction._replace(axis=0)
        )
        return [jnp.moveaxis(y.squeeze(axis + 1), 0, axis) for y in scanned]

    def by_widened(self, scan: Callable[..., list[Array]]) -> list[Array]:
        """The kept leaves of `scan(operator, leaves, inits, direction)`, by `scan_widened`."""
        directed = lambda *arguments: scan(*arguments, self.direction)
        return self.only_kept(scan_widened(directed, self.operator, self.leaves, self.inits))

    def portable_plan(self) -> Plan["BlockScan"]:
        if self.is_scalar and 0 in self.shape:
            return NOTHING_TO_SCAN
        if self.operator.is_product:
            return Plan(lambda call: call.by_widened(scan_product), "tree with separate exponents")
        if self.operator.scan_in_jax:
            return Plan(lambda call: call.by_widened(_by_xla), "XLA's scan")
        return Plan(BlockScan.by_tree, "tree")


NOTHING_TO_SCAN = Plan[BlockScan](lambda call: call.only_kept(call.leaves), "nothing to scan")


def not_scalar(why: str) -> Refusal:
    advice = "Operators that work element by element are the fastest."
    return Refusal(f"the operator is no plain function of scalars: {why}", advice)


def in_memory_order(
    plan_scan: Callable[[BlockScan], Plan[Any] | Refusal], call: BlockScan
) -> Plan[BlockScan] | Refusal:
    """Scans a transposed array as it lies in memory.

    Under vmap, JAX's elementwise operations move the batch axis to the front. XLA would have to
    store that transpose for a loop or a kernel. Transposing it back is free, as the two cancel.
    """
    if (order := call.memory_order) is None:
        return plan_scan(call)
    plan = plan_scan(_transposed(call, order))
    if isinstance(plan, Refusal):
        return plan

    def run(call: BlockScan) -> list[Array]:
        return [y.transpose(np.argsort(order)) for y in plan.run(_transposed(call, order))]

    return Plan(run, plan.form, plan.misses)


def _transposed(call: BlockScan, order: tuple[int, ...]) -> BlockScan:
    def transpose(x: Any) -> Any:
        is_type = isinstance(x, ShapedArray)
        return ShapedArray([x.shape[k] for k in order], x.dtype) if is_type else x.transpose(order)

    return dataclasses.replace(
        call,
        leaves=list(map(transpose, call.leaves)),
        inits=list(map(transpose, call.inits)),
        direction=call.direction._replace(axis=order.index(call.direction.axis)),
        memory_order=None,
    )


def scan_by_tree(
    combine: Combine, leaves: Leaves, inits: Leaves, direction: Direction
) -> list[Array]:
    """lax.associative_scan, or a loop for a symbolic length, which that refuses."""
    axis, reverse, _ = direction
    leaves = at_full_length(start_from_init(combine, leaves, inits, direction), axis)
    if not is_symbolic(leaves[0].shape[axis]):
        return lax.associative_scan(combine, leaves, reverse, axis)

    def advance(state: tuple[Array, list[Array]], row: list[Array]) -> tuple[Any, list[Array]]:
        started, carry = state
        carry = jax.tree.map(lambda new, x: jnp.where(started, new, x), combine(carry, row), row)
        return (jnp.ones((), bool), carry), carry

    rows = [jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1) for x in leaves]
    start = jnp.zeros((), bool), [x[0] for x in rows]
    _, scanned = lax.scan(advance, start, rows, reverse=reverse)
    return [jnp.moveaxis(jnp.squeeze(x, axis + 1), 0, axis) for x in scanned]


def scan_widened(
    scan: Callable[..., list[Array]], operator: Operator, leaves: Leaves, inits: Leaves
) -> list[Array]:
    """`scan(operator, leaves, inits)` with half floats widened, so that they are rounded once."""
    widen = half_float_widening(operator)
    wide_leaves, wide_inits = ([x.astype(widen(x.dtype)) for x in xs] for xs in (leaves, inits))
    scanned = scan(operator.widened(widen), wide_leaves, wide_inits)
    return [x.astype(dtype) for x, dtype in zip(scanned, operator.dtypes, strict=True)]


def _by_xla(operator: Operator, leaves: Leaves, inits: Leaves, direction: Direction) -> list[Array]:
    (x,) = start_from_init(operator.combine, leaves, inits, direction)
    assert operator.scan_in_jax is not None
    return [operator.scan_in_jax(x, direction.axis, direction.reverse)]
