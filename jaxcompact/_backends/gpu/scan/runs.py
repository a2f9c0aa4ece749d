"""How a thread scans its run of consecutive elements, and what it passes on as their total."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array, lax

from jaxcompact._backends.gpu.block.warp import prepend
from jaxcompact._backends.gpu.thread import operators
from jaxcompact._backends.gpu.thread.operators import Combine, Element, Lifting
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.wide_range import EXPONENT

Result = TypeVar("Result")
# A function that returns whether a test holds for any element of the rows in a warp or a block.
Vote = Callable[[Callable[[Element], Array]], Array]


class Prefix(NamedTuple):
    total: Element  # the total of all earlier elements
    exists: Array  # false if there are no earlier elements


class RunScanner:
    """Scans a thread's run of consecutive elements, whose total is an ordinary element."""

    # The dtypes of any extra leaves, such as an exponent, that come first in a run's total.
    added_dtypes: tuple[np.dtype, ...] = ()

    def __init__(self, combine: Combine) -> None:
        self.combine = self.combine_totals = combine

    @property
    def of_totals(self) -> "RunScanner":
        """The scanner for the pass that scans the tiles' totals."""
        return RunScanner(self.combine_totals)

    def start(self, elements: Sequence[Element]) -> tuple[list[Element], Element]:
        """What the thread must hold until it knows the run's prefix, and the run's total."""
        scanned = list(itertools.accumulate(elements, self.combine))
        return scanned, scanned[-1]

    def finish(self, prefix: Prefix, held: Sequence[Element]) -> list[Element]:
        """The run's results. Applying the prefix last shortens dependency and rounding chains."""
        return [prepend(self.combine, prefix.total, x, prefix.exists) for x in held]

    def lower(self, total: Element) -> Element:
        """Converts a total to an ordinary element, without the extra leaves."""
        return total

    def scan_whole_rows(self, scan: Callable[["RunScanner"], Result], vote: Vote) -> Result:
        """Calls `scan` on rows that fit one warp or block, whose threads can therefore `vote`."""
        return scan(self)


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

    def scan_whole_rows(self, scan: Callable[[RunScanner], Result], vote: Vote) -> Result:
        """Skips the separate exponents if the threads vote that no element needs one."""
        needs_exponents = vote(lambda element: ~self._lifting.suits_plain_floats(element))
        return lax.cond(needs_exponents, lambda: scan(self), lambda: scan(RunScanner(self.combine)))


def scanner_for(operator: Operator) -> RunScanner:
    combine = operators.in_registers(operator)
    if operator.is_product:
        return ProductScanner(combine, operators.with_wide_range(operator))
    return RunScanner(combine)
