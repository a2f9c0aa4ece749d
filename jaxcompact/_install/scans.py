"""Takes over `lax.cumsum` and its relatives."""

import numpy as np
from jax import Array, lax

from jaxcompact._core.choice import Site
from jaxcompact._core.plans import Call
from jaxcompact._install import limits
from jaxcompact._install.takeover import JaxCall
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.precision import needs_compensation
from jaxcompact._operators.reader import named_operator
from jaxcompact._scans.block_scan import block_scan
from jaxcompact._scans.description import BlockScan

SCANS = [scan for scan in NamedScan if not scan.is_recurrence]


class JaxScan(JaxCall):
    def __init__(
        self, scan: NamedScan, site: Site, count: int, *, axis: int, reverse: bool
    ) -> None:
        super().__init__(site, count)
        self.name, self._scan = f"lax.{scan.value}", scan
        self.axes, self._direction = [axis], Direction(axis, reverse)

    def why_left(self) -> str | None:
        (x,) = self.types
        length = x.shape[self._direction.axis]
        if length < limits.LIMITS.least_scanned_axis:
            return "its scanned axis is short"
        # Leave float64 arithmetic to JAX's more accurate tree, unless our scan compensates for
        # rounding. Narrower floats are fine, since our serial scans accumulate them in float64.
        operator = named_operator(self._scan, x.dtype)
        rounds = any(step.rounds for step in operator.steps)
        if x.dtype == np.float64 and rounds and not needs_compensation(operator, length):
            return "a serial scan of float64 would be less accurate"
        return None

    def main_call(self) -> Call:
        operator = named_operator(self._scan, self.types[0].dtype)
        return BlockScan(operator, self.types, [], self._direction)

    def run(self, *operands: Array) -> list[Array]:
        # Put a barrier before the scan. If the operand comes from top_k, XLA would merge our slices
        # with top_k's, no longer recognise the top_k, and run a full sort. We can't test for that
        # case, since jnp's scans are jitted separately, which hides the operand's producer.
        (x,) = lax.optimization_barrier(operands)
        return block_scan(named_operator(self._scan, x.dtype), [x], [], self._direction)
