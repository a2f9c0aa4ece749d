"""How a thread scans its run of consecutive elements, and what it passes on as their total."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._backends.gpu.block.warp import prepend, select_element
from jaxcompact._backends.gpu.thread import operators
from jaxcompact._backends.gpu.thread.intrinsics import rolled_loop
from jaxcompact._backends.gpu.thread.mlir import spread
from jaxcompact._backends.gpu.thread.operators import Combine, Element, Lifting
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.wide_range import EXPONENT

Result = TypeVar("Result")
# A function that returns whether a test holds for any element of the rows in a warp or a block.
Vote = Callable[[Callable[[Element], Array]], Array]


class Prefix(NamedTuple):
    total: Element  # the total of all earlier elements
    exists: Array  # false if there are no earlier elements


class Span(NamedTuple):
    """A thread's consecutive runs, which it loads and stores by their number."""

    runs: int
    load: Callable[[Array], list[Element]]
    store: Callable[[Array, Sequence[Element]], None]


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

    def total_of_span(self, span: Span) -> Element:
        def add_run(earlier_runs: Array, total: Element) -> Element:
            return self._extend(total, span.load(earlier_runs + 1))

        first: Element = list(self.start(span.load(jnp.int32(0)))[1])
        return rolled_loop(span.runs - 1, add_run, first) if span.runs > 1 else first

    def _extend(self, total: Element, run: Sequence[Element]) -> Element:
        return list(self.combine_totals(total, self.start(run)[1]))

    def finish_span(self, span: Span, carry: Prefix | None, in_tile: Prefix) -> None:
        """Stores a span's results, given the totals of the earlier tiles and the earlier spans."""

        def scan_run(number: Array, total: Element) -> Element:
            held, of_run = self.start(span.load(number))
            before = Prefix(total, in_tile.exists | (spread(number) > 0))
            span.store(number, self.finish(self._joined(carry, before), held))
            return prepend(self.combine_totals, total, of_run, before.exists)

        rolled_loop(span.runs, scan_run, in_tile.total)

    def _joined(self, carry: Prefix | None, in_tile: Prefix) -> Prefix:
        if carry is None:
            return in_tile
        both = prepend(self.combine_totals, carry.total, in_tile.total, carry.exists)
        total = select_element(in_tile.exists, both, carry.total)
        return Prefix(total, in_tile.exists | carry.exists)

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
        return list(elements), self._lifting.total((), elements)

    def finish(self, prefix: Prefix, held: Sequence[Element]) -> list[Element]:
        return self._serially(Prefix(self.lower(prefix.total), prefix.exists), held)

    def finish_span(self, span: Span, carry: Prefix | None, in_tile: Prefix) -> None:
        """The serial loop goes on through the whole span, so no run's total is needed."""
        start, has_start = self._joined(carry, in_tile)

        def scan_run(number: Array, last: Element) -> Element:
            before = Prefix(last, has_start | (spread(number) > 0))
            span.store(number, results := self._serially(before, span.load(number)))
            return list(results[-1])

        rolled_loop(span.runs, scan_run, self.lower(start))

    def _extend(self, total: Element, run: Sequence[Element]) -> Element:
        return self._lifting.total(total, run)

    def _serially(self, before: Prefix, elements: Sequence[Element]) -> list[Element]:
        first = prepend(self.combine, before.total, elements[0], before.exists)
        return list(itertools.accumulate(elements[1:], self.combine, initial=first))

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
