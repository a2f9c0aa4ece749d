"""Looks at what computes an operand, in the StableHLO that JAX has emitted so far.

XLA fuses a producer into its own operations, but not into a kernel or a loop. So a plan depends on
whether the operand is in memory anyway, and in which axis order. Every plan is correct, but plans
differ in speed and in how a float scan rounds. If JAX's MLIR bindings change and the walk fails,
each query returns a safe default.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax

from jaxcompact._core.jax_compat import INLINE_WHILE_TRACING, mlir

Question = TypeVar("Question", bound=Callable[..., Any])

# XLA stores these operations' results and block arguments in memory, so `is_stored` holds for them.
_STORING = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("case", "constant", "convolution", "custom_call", "dot_general", "fft"),
        *("optimization_barrier", "scatter", "sort", "while"),
    )
)
_JOINING = frozenset({"stablehlo.concatenate", "stablehlo.pad"})
_SAME_BYTES = frozenset({"stablehlo.reshape", "sdy.sharding_constraint"})
# `Producer.orders` stops its search at these operations, since XLA moves no transpose across them.
_FIXING_THE_ORDER = frozenset({"stablehlo.concatenate", "stablehlo.reshape"})
# A search through producers stops after visiting this many values, to stay fast in a long program.
_MOST_VISITS = 200

# A jit that is inlined while tracing. JAX lowers an ordinary inner jit before its caller, so a
# lowering rule inside it could not see the caller's operations that produce its operands.
inlined_jit = functools.partial(jax.jit, inline=INLINE_WHILE_TRACING)


def _on_any_error(safe_answer: Any) -> Callable[[Question], Question]:
    def guard(question: Question) -> Question:
        @functools.wraps(question)
        def ask(*args: Any) -> Any:
            try:
                return question(*args)
            except Exception:
                return safe_answer

        return cast(Question, ask)

    return guard


class Producer(NamedTuple):
    """An MLIR value, and the `func.call`s that were entered to reach it, innermost last."""

    value: Any
    module: Any  # JAX's `ModuleContext`, in which a called function is looked up by name
    calls: tuple[Any, ...] = ()

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, value: Any) -> "Producer":
        return cls(value, ctx.module_context)

    @property
    @_on_any_error(False)
    def is_stored(self) -> bool:
        """Whether the value is surely in memory. An inner jit's argument may be fused instead."""
        source, operation = self._resolved()
        if operation is None:
            owner = source.value.owner.owner.operation
            is_main = owner.name == "func.func" and owner.attributes["sym_name"].value == "main"
            return is_main or owner.name in _STORING
        if operation.name in _SAME_BYTES:
            return source._replace(value=operation.operands[0]).is_stored
        return operation.name in _STORING

    @property
    @_on_any_error(False)
    def is_best_stored(self) -> bool:
        """Whether a mask is in memory, or is joined from pieces, which would fuse into branches."""
        source, operation = self._resolved()
        if operation is not None and operation.name in _SAME_BYTES:
            return source._replace(value=operation.operands[0]).is_best_stored
        return self.is_stored or (operation and operation.name) in _JOINING

    @property
    @_on_any_error(False)
    def reads_a_gather(self) -> bool:
        """Whether a gather is among the operations that XLA could fuse into the value's reader."""
        waiting = [self]
        seen: set[Any] = set()
        while waiting and len(seen) < _MOST_VISITS:
            source, operation = waiting.pop()._resolved()
            if operation is None or operation.name in _STORING or source.value in seen:
                continue
            if operation.name == "stablehlo.gather":
                return True
            seen.add(source.value)
            waiting += (source._replace(value=x) for x in operation.operands)
        return False

    @property
    @_on_any_error(0)
    def merged_axes(self) -> int:
        """If the value is a reshape, how many axes fewer it has than its operand. Otherwise 0."""
        source, operation = self._resolved()
        if operation is None or operation.name != "stablehlo.reshape":
            return 0
        return len(_shape_of(operation.operands[0])) - len(_shape_of(source.value))

    @property
    @_on_any_error(False)
    def is_top_k(self) -> bool:
        source, operation = self._resolved()
        if operation is not None and operation.name in _SAME_BYTES | {"stablehlo.transpose"}:
            return source._replace(value=operation.operands[0]).is_top_k
        return operation is not None and operation.name == "chlo.top_k"

    def orders(self) -> Iterator[tuple[int, ...]]:
        """For each stored array behind the value, the value's axes in that array's memory order."""
        shape = _shape_of(self.value)
        waiting = collections.deque([(self, tuple(range(len(shape))))])
        seen: set[Any] = set()
        while waiting and len(seen) < _MOST_VISITS:
            producer, axes = waiting.popleft()
            source, operation = producer._resolved()
            if (source.value, axes) in seen:
                continue
            seen.add((source.value, axes))
            if operation is None or operation.name in _STORING | _FIXING_THE_ORDER:
                if 2 * math.prod(_shape_of(source.value)) > math.prod(shape):
                    yield axes
                continue
            if operation.name == "stablehlo.transpose":
                permutation = list(operation.attributes["permutation"])
                axes = tuple(axes[permutation.index(k)] for k in range(len(axes)))
            alike = (x for x in operation.operands if len(_shape_of(x)) == len(axes))
            waiting.extend((source._replace(value=x), axes) for x in alike)

    def _resolved(self) -> tuple["Producer", Any]:
        """Follows the value through calls to its defining operation, or None for an argument."""
        value = self.value
        if not isinstance(value.owner, mlir.ir.Block):
            operation = value.owner.operation
            if operation.name != "func.call":
                return self, operation
            callee = self.module.symbol_table[operation.attributes["callee"].value]
            (body,) = callee.regions[0].blocks
            *_, returns = body.operations
            inner = returns.operands[mlir.ir.OpResult(value).result_number]
            return Producer(inner, self.module, (*self.calls, operation))._resolved()
        owner, number = value.owner.owner.operation, mlir.ir.BlockArgument(value).arg_number
        if owner.name == "func.func" and self.calls:
            *outer, call = self.calls
            return Producer(call.operands[number], self.module, tuple(outer))._resolved()
        return self, None


@_on_any_error(None)
def memory_order(producers: Sequence[Producer]) -> tuple[int, ...] | None:
    """The commonest axis order in memory of the producers' sources, or None if untransposed."""
    votes = collections.Counter(order for producer in producers for order in producer.orders())
    own = tuple(range(len(_shape_of(producers[0].value))))
    best = max(votes, key=votes.__getitem__, default=own)
    return best if votes[best] > votes[own] else None


def _shape_of(value: Any) -> list[int]:
    return getattr(value.type, "shape", [])
