"""How a thread scans its run of consecutive elements, and what it passes on as their total."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.gpu.block.warp import prepend
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import (
    Combine,
    Element,
    Lifting,
    in_registers,
    with_wide_range,
)
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.wide_range import EXPONENT

# Scans the elements that a warp or a block holds.
ScanHeld = Callable[["RunScanner", Sequence[Element]], list[Element]]
# Whether a flag is true in any thread of that warp or block.
Vote = Callable[[Array], Array]


class Prefix(NamedTuple):
    total: Element  # of what comes before
    exists: Array  # false where nothing does


class RunScanner:
    """The total of a run is an element like any other."""

    added_dtypes: tuple[np.dtype, ...] = ()  # of the leaves that a total has before an element's

    def __init__(self, combine: Combine) -> None:
        self.combine = self.combine_totals = combine

    @property
    def of_totals(self) -> "RunScanner":
        """For a scan whose elements are this one's totals."""
        return RunScanner(self.combine_totals)

    def start(self, elements: Sequence[Element]) -> tuple[list[Element], Element]:
        """What the thread must hold until it knows the run's prefix, and the run's total."""
        scanned = list(itertools.accumulate(elements, self.combine))
        return scanned, scanned[-1]

    def finish(self, prefix: Prefix, held: Sequence[Element]) -> list[Element]:
        """The results. Applying the prefix last shortens the dependency and rounding chains."""
        return [prepend(self.combine, prefix.total, x, prefix.exists) for x in held]

    def lower(self, total: Element) -> Element:
        """A total as an element."""
        return total

    def scan_whole_rows(
        self, scan: ScanHeld, elements: Sequence[Element], vote: Vote
    ) -> list[Element]:
        """`scan`, for rows that lie within one warp or block."""
        return scan(self, elements)


class ProductScanner(RunScanner):
    """For `cumprod` and recurrences. Only totals pay for the separate exponents of `WideRange`.

    A run's results come from a serial loop in plain floats, which starts at the result before it.
    """

    added_dtypes = (EXPONENT,)

    def __init__(self, combine: Combine, lifting: Lifting) -> None:
        self.combine, self.combine_totals, self._lifting = combine, lifting.combine, lifting

    def start(self, elements: Sequence[Element]) -> tuple[list[Element], Element]:
        return list(elements), self._lifting.total(elements)

    def finish(self, prefix: Prefix, held: Sequence[Element]) -> list[Element]:
        first = prepend(self.combine, self.lower(prefix.total), held[0], prefix.exists)
        return list(itertools.accumulate(held[1:], self.combine, initial=first))

    def lower(self, total: Element) -> Element:
        return self._lifting.lower(total)

    def scan_whole_rows(
        self, scan: ScanHeld, elements: Sequence[Element], vote: Vote
    ) -> list[Element]:
        """The threads vote, and take plain floats if those suit all of their elements."""

        def branch(scanner: RunScanner) -> Callable[[Sequence[Element]], list[list[Array]]]:
            return lambda elements: list(map(list, scan(scanner, elements)))

        are_plain = map(self._lifting.suits_plain_floats, elements)
        needs_exponents = vote(~functools.reduce(jnp.logical_and, are_plain))
        held = [list(map(spread, x)) for x in elements]
        return lax.cond(needs_exponents, branch(self), branch(RunScanner(self.combine)), held)


def scanner_for(operator: Operator) -> RunScanner:
    combine = in_registers(operator)
    return (
        ProductScanner(combine, with_wide_range(operator))
        if operator.is_product
        else RunScanner(combine)
    )
