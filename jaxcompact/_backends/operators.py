"""A scan's operator as a list of scalar steps.

Unlike a jaxpr, it has no shapes and no mesh, and it compares by value. So each backend can run it
on its own kind of array, at its own precision, and equal operators share one compilation.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

Value = TypeVar("Value")

# The elementwise primitives that an operator may use.
# fmt: off
CHEAP = frozenset({
    "abs", "add", "and", "clamp", "complex", "conj", "convert_element_type", "eq", "ge", "gt",
    "imag", "is_finite", "le", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "real",
    "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "square",
    "sub", "xor",
})
_COSTLY = frozenset({
    "atan2", "ceil", "cos", "div", "exp", "exp2", "expm1", "floor", "integer_pow", "log", "log1p",
    "logistic", "pow", "rem", "round", "rsqrt", "sin", "sqrt", "tanh",
})
# fmt: on
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call", "stop_gradient")
_UNCHANGING = ("pvary", "copy", "stop_gradient")


@dataclasses.dataclass(frozen=True)
class Step:
    """A primitive applied to earlier values, or else a constant."""

    dtype: np.dtype
    primitive: core.Primitive | None = None
    inputs: tuple[int, ...] = ()
    params: tuple[tuple[str, Any], ...] = ()
    constant: bytes = b""  # Bytes tell -0.0 from 0.0, and make NaN equal to itself.

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else "constant"

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.constant, self.dtype).reshape(())


@dataclasses.dataclass(frozen=True, repr=False)
class Operator:
    """Values are numbered: the left leaves, the right leaves, then each step's result."""

    dtypes: tuple[np.dtype, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    # XLA's own scan for this operator, as xla_scan(x, axis, reverse), if it has one.
    xla_scan: Callable[..., Array] | None = None

    def __repr__(self) -> str:
        return f"Operator({' '.join(step.name for step in self.steps)})"

    @property
    def names(self) -> frozenset[str]:
        return frozenset(step.name for step in self.steps) - {"constant"}

    @property
    def is_sum(self) -> bool:
        steps = [(step.name, sorted(step.inputs)) for step in self.steps]
        return steps == [("add", [0, 1])] and self.results == (2,)

    def evaluate(
        self,
        left: Sequence[Value],
        right: Sequence[Value],
        run: Callable[[Step, list[Value], list[np.dtype]], Value],
    ) -> list[Value]:
        """Calls `run(step, its inputs, their dtypes)` for each step."""
        values, dtypes = [*left, *right], list(2 * self.dtypes)
        for step in self.steps:
            values.append(
                run(step, [values[k] for k in step.inputs], [dtypes[k] for k in step.inputs])
            )
            dtypes.append(step.dtype)
        return [values[k] for k in self.results]

    def on_arrays(
        self, widen: Callable[[np.dtype], np.dtype]
    ) -> Callable[[Sequence[Array], Sequence[Array]], list[Array]]:
        """The operator for arrays of one shape, with each dtype replaced by `widen` of it."""

        def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            def run(step: Step, inputs: list[Array], _: Any) -> Array:
                dtype = widen(step.dtype)
                if step.primitive is None:
                    return lax.full_like(right[0], step.value.astype(dtype), dtype)
                if step.name == "convert_element_type":
                    return inputs[0].astype(dtype)
                return step.primitive.bind(*inputs, **dict(step.params))

            return self.evaluate(left, right, run)

        return combine


def at_least_float32(dtype: np.dtype) -> np.dtype:
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def from_jaxpr(traced: Any, ignore_derivatives: bool) -> Operator | str:
    """The operator that `traced` applies to each element, or the reason why there is none."""
    avals = [var.aval for var in traced.jaxpr.invars]
    if len({aval.shape for aval in avals}) > 1:
        return "its leaves differ in shape"
    if any(not isinstance(aval.dtype, np.dtype) for aval in avals):
        return "a leaf is no array of numbers"
    reader = _Reader(len(avals), ignore_derivatives)
    results = reader.read(traced.jaxpr, traced.consts, range(len(avals)))
    dtypes = tuple(aval.dtype for aval in avals[: len(avals) // 2])
    return reader.obstacle or Operator(dtypes, tuple(reader.steps), tuple(results))


@dataclasses.dataclass
class _Reader:
    """Inlines a jaxpr into steps. Every value is either elementwise or the same everywhere."""

    arguments: int
    ignore_derivatives: bool
    steps: list[Step] = dataclasses.field(default_factory=list)
    obstacle: str | None = None

    def read(self, jaxpr: core.Jaxpr, consts: Sequence[Any], inputs: Sequence[int]) -> list[int]:
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            numbers[var] = self._constant(const, var.aval)

        def number(var: Any) -> int:
            return (
                self._constant(var.val, var.aval) if isinstance(var, core.Literal) else numbers[var]
            )

        for eqn in jaxpr.eqns:
            outs = self._equation(eqn, list(map(number, eqn.invars)))
            numbers.update(zip(eqn.outvars, outs, strict=True))
        return list(map(number, jaxpr.outvars))

    def _equation(self, eqn: Any, inputs: list[int]) -> list[int]:
        name = eqn.primitive.name
        if name in _OWN_DERIVATIVE and not self.ignore_derivatives:
            self.obstacle = self.obstacle or f"its '{name}' has a derivative of its own"
        if name in _CALLS:
            inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            return self.read(inner.jaxpr, inner.consts, inputs)
        if name in _UNCHANGING or (name == "broadcast_in_dim" and eqn.invars[0].aval.size == 1):
            return inputs[: len(eqn.outvars)]
        if name not in CHEAP | _COSTLY or eqn.params.get("out_dtype") is not None:
            self.obstacle = (
                self.obstacle or f"it uses '{name}', which is not known to be elementwise"
            )
            return [0] * len(eqn.outvars)
        params: Mapping[str, Any] = {} if name == "convert_element_type" else eqn.params
        dtype = eqn.outvars[0].aval.dtype
        return [self._add(Step(dtype, eqn.primitive, tuple(inputs), tuple(params.items())))]

    def _constant(self, value: Any, aval: Any) -> int:
        is_number = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
        if isinstance(value, jax.core.Tracer) or not is_number or aval.size != 1:
            self.obstacle = self.obstacle or "it closes over an array or a traced value"
            return 0
        bits = np.asarray(jax.device_get(value)).astype(aval.dtype).tobytes()
        return self._add(Step(aval.dtype, constant=bits))

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return self.arguments + len(self.steps) - 1
