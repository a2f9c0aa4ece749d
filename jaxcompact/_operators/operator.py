"""A scan's operator, as a program on scalars, and the operators that the package defines."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Container, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core import broadcasts
from jaxcompact._operators.directions import Combine
from jaxcompact._operators.program import Program, Step, Widen

DECAY, STATE = 0, 1  # the leaves a and b of the recurrence h[i] = a[i] * h[i - 1] + b[i]


class NamedScan(enum.Enum):
    """A built-in scan. Each only accumulates, so a backend may compute it in wider floats."""

    CUMSUM = "cumsum"
    CUMPROD = "cumprod"
    CUMMAX = "cummax"
    CUMMIN = "cummin"
    CUMLOGSUMEXP = "cumlogsumexp"
    # The two recurrences scan the leaves a and b of h[i] = a[i] * h[i - 1] + b[i].
    RECURRENCE = "linear recurrence"
    CUT_RECURRENCE = "linear recurrence in which a zero lets nothing through, not even NaN"

    @property
    def is_recurrence(self) -> bool:
        return self in (NamedScan.RECURRENCE, NamedScan.CUT_RECURRENCE)

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """The results of `values`, in a form whose derivative is the one the scan promises."""
        results = self.values(left, right)
        is_extreme = self in (NamedScan.CUMMAX, NamedScan.CUMMIN)
        if is_extreme and jnp.issubdtype(right[0].dtype, jnp.inexact):
            # Select the result, so that a tie's whole gradient goes to the later operand. lax.max
            # would give half to the earlier operand, which may be an exclusive scan's identity.
            (extreme,), (earlier,), (later,) = results, left, right
            return [broadcasts.choose((extreme == later) | (later != later), later, earlier)]
        return results

    def values(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        if not self.is_recurrence:
            return [_OPERATIONS[self](left[0], right[0])]
        (a_before, b_before), (a, b) = left, right
        times = cutting_product if self is NamedScan.CUT_RECURRENCE else lax.mul
        return [times(a, a_before), times(a, b_before) + b]

    def identity(self, dtype: np.dtype) -> np.ndarray:
        """The scan's identity, or the nearest value that `dtype` can represent."""
        identity = _IDENTITIES[self]
        if jnp.issubdtype(dtype, jnp.integer):
            identity = min(max(identity, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max)
        elif np.isinf(identity) and not np.isinf(np.asarray(identity).astype(dtype)):
            identity = np.sign(identity) * float(jnp.finfo(dtype).max)  # Some float8s have no inf.
        return np.asarray(identity, dtype)

    def in_jax(self, dtype: np.dtype) -> Callable[..., Array] | None:
        """JAX's inclusive `scan(array, axis, reverse)`, or None if it has no correct one."""
        if self is NamedScan.CUMLOGSUMEXP and dtype.kind == "c":
            return None
        return getattr(lax, self.value, None)


def cutting_product(factor: Array, x: Array) -> Array:
    """`factor * x`, but 0 for a factor of 0, even if `x` is infinite or NaN."""
    return broadcasts.choose(factor == 0, np.zeros((), x.dtype), factor * x)


def _logaddexp(a: Array, b: Array) -> Array:
    if a.dtype.kind != "c":
        return jnp.logaddexp(a, b)
    # Select the other operand where one is -inf, for which complex logaddexp is NaN on JAX 0.10.2.
    total = broadcasts.choose(b.real == -np.inf, a, jnp.logaddexp(a, b))
    return broadcasts.choose(a.real == -np.inf, b, total)


_OPERATIONS: dict[NamedScan, Callable[[Array, Array], Array]] = {
    NamedScan.CUMSUM: lax.add,
    NamedScan.CUMPROD: lax.mul,
    NamedScan.CUMMAX: lax.max,
    NamedScan.CUMMIN: lax.min,
    NamedScan.CUMLOGSUMEXP: _logaddexp,
}
_IDENTITIES = {
    NamedScan.CUMSUM: 0,
    NamedScan.CUMPROD: 1,
    NamedScan.CUMMAX: -np.inf,
    NamedScan.CUMMIN: np.inf,
    NamedScan.CUMLOGSUMEXP: -np.inf,
}


def with_resets(
    combine: Combine, isolate: Callable[..., Sequence[Array]] = broadcasts.stop_gradient_where
) -> Combine:
    """Extends `combine` by a last leaf of flags, which are true where a segment starts.

    `isolate(flags, leaves)` keeps derivatives from passing from one segment into the next.
    """

    def segmented(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        (*earlier, reset_earlier), (*later, reset) = left, right
        combined = combine(isolate(reset, earlier), isolate(reset, later))
        return [*broadcasts.where_flagged(reset, later, combined), reset_earlier | reset]

    return segmented


@dataclasses.dataclass(frozen=True, repr=False)
class Operator(Program):
    """A program whose arguments are the left leaves and then the right ones."""

    named: NamedScan | None = None  # None for a user's operator
    has_resets: bool = False  # whether the last leaf flags the start of each segment

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return self.arguments[: len(self.results)]

    @functools.cached_property
    def pass_through_leaves(self) -> frozenset[int]:
        """The leaves whose result is just their right argument, such as closed-over constants."""
        count = len(self.results)
        return frozenset(leaf for leaf, k in enumerate(self.results) if k == count + leaf)

    @property
    def is_sum(self) -> bool:
        return self.only_step == "add"

    @property
    def is_product(self) -> bool:
        """Whether this is a float `cumprod` or recurrence, whose partial products may overflow."""
        multiplies = self.named is NamedScan.CUMPROD or self.is_recurrence
        return multiplies and jnp.issubdtype(self.dtypes[0], jnp.inexact)

    @property
    def is_recurrence(self) -> bool:
        return self.named is not None and self.named.is_recurrence

    @functools.cached_property
    def linear_leaf(self) -> int | None:
        """The index of the leaf in which a sum or a recurrence is linear, or else None."""
        if self.is_recurrence:
            return STATE
        if self.has_resets and len(self.results) == 2:
            first, *others = self.steps
            is_add = first.name == "add" and sorted(first.inputs) == [0, 2]
            return 0 if is_add and [step.name for step in others] == ["select_n", "or"] else None
        return 0 if self.is_sum else None

    @property
    def scan_in_jax(self) -> Callable[..., Array] | None:
        """JAX's own function for the same scan, if there is one."""
        return self.named.in_jax(self.dtypes[0]) if self.named and not self.has_resets else None

    def by_steps(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """Runs the steps on arrays. Each result has the shape of its own leaf."""
        results = self.on_arrays([*left, *right])
        return [broadcasts.broadcast_alike(y, x)[0] for y, x in zip(results, right, strict=True)]

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """The results of `by_steps`, in a form that JAX differentiates correctly."""
        if not self.has_resets:
            return self.named.combine(left, right) if self.named else self.by_steps(left, right)

        def within_a_segment(earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
            if self.named:
                return self.named.combine(earlier, later)
            return self.by_steps([*earlier, left[-1]], [*later, right[-1]])[:-1]

        # Keep derivatives from crossing a reset. A linear scan does so by zeroing the operands,
        # since it may be transposed, and linear_transpose has no rule for stop_gradient.
        isolate = broadcasts.stop_gradient_where if self.linear_leaf is None else broadcasts.zeroed
        return self.keeping_broadcasts(with_resets(within_a_segment, isolate), left, right)

    def keeping_broadcasts(
        self, segmented: Combine, left: Sequence[Array], right: Sequence[Array]
    ) -> list[Array]:
        """`segmented(left, right)`, but the leaves that need no reset ignore the flags.

        Those are closed-over constants, and a recurrence's decay, whose product is never read
        after a reset. They would otherwise grow to the shape of the flags.
        """
        results = segmented(left, right)
        if self.is_recurrence:
            results[DECAY] = left[DECAY] * right[DECAY]
        return [right[k] if k in self.pass_through_leaves else x for k, x in enumerate(results)]

    def left_leaves_read(self, leaf: int) -> set[int]:
        """The leaves of the left argument that go into one leaf's result."""
        return {k for k in self._values_behind_results([leaf]) if k < len(self.results)}

    def leaves_read(self, leaves: Iterable[int]) -> list[int]:
        """The sorted indices of `leaves` and of all the leaves that their scan depends on."""
        count, found = len(self.results), set(leaves)
        behind = self._values_behind_results
        while more := {k % count for k in behind(found) if k < 2 * count} - found:
            found |= more
        return sorted(found)

    def leaves_carried(self, leaves: Iterable[int]) -> list[int]:
        """`leaves`, and all the leaves whose results a serial scan must carry to compute them."""
        found = set(leaves)
        while more := {k for leaf in found for k in self.left_leaves_read(leaf)} - found:
            found |= more
        return sorted(found)

    def with_tangents(self, leaves: Iterable[int], varied: Iterable[int]) -> list[int]:
        """Those of `leaves` whose results have a tangent, if the `varied` leaves and inits do."""
        sources = {k % len(self.results) for k in varied}
        inexact = (k for k in leaves if jnp.issubdtype(self.dtypes[k], jnp.inexact))
        return [k for k in inexact if not sources.isdisjoint(self.leaves_read([k]))]

    def restricted_to(self, leaves: Sequence[int]) -> "Operator":
        """The operator on just `leaves`, which must read no other leaf, without unused steps."""
        count = len(self.results)
        arguments = [*leaves, *(count + leaf for leaf in leaves)]
        computed = sorted(k for k in self._values_behind_results(leaves) if k >= 2 * count)
        renumbered = {old: new for new, old in enumerate(arguments + computed)}
        return Operator(
            tuple(self.arguments[k] for k in arguments),
            tuple(self.numbered_steps[k].with_inputs(renumbered.__getitem__) for k in computed),
            tuple(renumbered[self.results[leaf]] for leaf in leaves),
            named=self.named if len(leaves) == count else None,
            has_resets=self.has_resets and count - 1 in leaves and len(leaves) > 1,
        )

    def widened(self, widen: Widen, keep_narrow: Container[int] = ()) -> "Operator":
        """The same operator, with `widen` applied to each dtype.

        The steps whose numbers are in `keep_narrow` keep their dtype, with casts before and after.
        """
        steps: list[Step] = []
        numbers = list(range(len(self.arguments)))  # maps each value's old number to its new one

        def add(step: Step) -> int:
            steps.append(step)
            return len(self.arguments) + len(steps) - 1

        def cast(number: int, to: np.dtype) -> int:
            return add(Step(to, lax.convert_element_type_p, (number,)))

        for number, step in self.numbered_steps.items():
            dtype = widen(step.dtype)
            if number in keep_narrow:
                narrow = step.with_inputs(lambda k: cast(numbers[k], self.dtypes_used[k]))
                numbers.append(cast(add(narrow), dtype))
            else:
                constant = b"" if step.primitive else step.value.astype(dtype).tobytes()
                wide = dataclasses.replace(step, dtype=dtype, constant=constant)
                numbers.append(add(wide.with_inputs(numbers.__getitem__)))
        return dataclasses.replace(
            self,
            arguments=tuple(map(widen, self.arguments)),
            steps=tuple(steps),
            results=tuple(numbers[k] for k in self.results),
        )

    def _values_behind_results(self, leaves: Iterable[int]) -> set[int]:
        return self.values_behind(self.results[leaf] for leaf in leaves)


def independent_groups(
    leaves: Iterable[int], needed_by: Callable[[Iterable[int]], list[int]]
) -> list[list[int]]:
    """Splits `leaves` into sorted groups, no two of which need the same leaf."""
    groups: list[list[int]] = []
    for leaf in leaves:
        needed = set(needed_by([leaf]))
        tied = [group for group in groups if needed & set(needed_by(group))]
        groups = [*(group for group in groups if group not in tied), sum(tied, [leaf])]
    return list(map(sorted, groups))
