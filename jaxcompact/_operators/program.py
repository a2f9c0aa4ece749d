"""A scan's operator, or a predicate, as a list of scalar steps.

Unlike a jaxpr, it has no shapes and no mesh, and it compares by value. So each backend can run it
on its own kind of array, at its own precision, and equal programs share one compilation.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.broadcasts import broadcast_alike
from jaxcompact._core.jax_compat import core
from jaxcompact._core.types import at_least_float32

BackendValue = TypeVar("BackendValue")
Widen = Callable[[np.dtype], np.dtype]

# The elementwise primitives that a program may use. A costly one needs tens of cycles on a CPU.
# fmt: off
CHEAP = frozenset({
    "abs", "add", "and", "clamp", "complex", "conj", "convert_element_type", "eq", "ge", "gt",
    "imag", "is_finite", "le", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "real",
    "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "square",
    "sub", "xor",
})
TRANSCENDENTAL = frozenset({
    "atan2", "cos", "exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "sin", "tanh",
})
COSTLY = TRANSCENDENTAL | {"ceil", "div", "floor", "integer_pow", "rem", "round", "rsqrt", "sqrt"}
# fmt: on


class NotScalar(Exception):
    """Raised with the reason why a function can't be read, or unrolled, as steps on scalars."""


@dataclasses.dataclass(frozen=True)
class Step:
    """A primitive applied to earlier values, or else a constant."""

    dtype: np.dtype
    primitive: core.Primitive | None = None
    inputs: tuple[int, ...] = ()
    params: tuple[tuple[str, Any], ...] = ()
    constant: bytes = b""  # a constant's value, as bytes so that -0.0 != 0.0 and NaN equals itself

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else "constant"

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.constant, self.dtype).reshape(())

    def with_inputs(self, renumber: Callable[[int], int]) -> "Step":
        return dataclasses.replace(self, inputs=tuple(map(renumber, self.inputs)))

    @property
    def rounds(self) -> bool:
        exact = {"constant", "max", "min", "select_n", "abs", "neg"}
        return jnp.issubdtype(self.dtype, jnp.inexact) and self.name not in exact


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """Steps on numbered values: the arguments are numbered first, and then each step's result."""

    arguments: tuple[np.dtype, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({' '.join(step.name for step in self.steps)})"

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(step.name for step in self.steps) - {"constant"}

    @functools.cached_property
    def dtypes_used(self) -> list[np.dtype]:
        """The dtype of each numbered value."""
        return [*self.arguments, *(step.dtype for step in self.steps)]

    @functools.cached_property
    def numbered_steps(self) -> dict[int, Step]:
        """Each step, by the number of its result."""
        return dict(enumerate(self.steps, len(self.arguments)))

    @property
    def only_step(self) -> str | None:
        """The name of the program's step, if it does nothing but apply one to its two arguments."""
        is_one_step = self.results == (2,) and [sorted(s.inputs) for s in self.steps] == [[0, 1]]
        return self.steps[0].name if is_one_step else None

    @property
    def has_half_floats(self) -> bool:
        return any(at_least_float32(dtype) != dtype for dtype in self.dtypes_used)

    def depth_first(self, wanted: Iterable[int]) -> list[int]:
        """The numbers of the steps behind these values, in an order that keeps few values live."""
        order: dict[int, None] = {}
        waiting = list(wanted)[::-1]
        while waiting:
            step = self.numbered_steps.get(waiting[-1])
            inputs = step.inputs if step else ()
            if missing := [k for k in inputs if k in self.numbered_steps and k not in order]:
                waiting.append(missing[0])
            else:
                order[waiting.pop()] = None
        return [k for k in order if k in self.numbered_steps]

    @functools.cached_property
    def live_bytes(self) -> int:
        """The most bytes of values that `depth_first` needs at once, with all of the constants."""
        size = lambda numbers: sum(self.dtypes_used[k].itemsize for k in numbers)
        steps = {k: self.numbered_steps[k] for k in self.depth_first(self.results)}
        live = {*self.results, *(k for k, step in steps.items() if step.primitive is None)}
        most = now = size(live)
        for number, step in reversed(steps.items()):
            if step.primitive:
                now += size(set(step.inputs) - live) - size([number])
                live.update(step.inputs)
                most = max(most, now)
        return most

    def operand_dtypes(self, step: Step) -> list[np.dtype]:
        return [self.dtypes_used[k] for k in step.inputs]

    def values_behind(self, numbers: Iterable[int]) -> set[int]:
        """These value numbers, and the numbers of all the values that they depend on."""
        behind = set(numbers)
        for number, step in reversed(self.numbered_steps.items()):
            if number in behind:
                behind.update(step.inputs)
        return behind

    def evaluate(
        self,
        arguments: Sequence[BackendValue],
        run: Callable[[Step, list[BackendValue]], BackendValue],
    ) -> list[BackendValue]:
        """Calls `run(step, its inputs)` for each step."""
        values = list(arguments)
        for step in self.steps:
            values.append(run(step, [values[k] for k in step.inputs]))
        return [values[k] for k in self.results]

    def on_arrays(self, arguments: Sequence[Array]) -> list[Array]:
        """Runs the steps on arrays of one rank that broadcast. A constant result is a scalar."""

        def run(step: Step, inputs: list[Any]) -> Any:
            if step.primitive is None:
                return step.value
            if step.name == "convert_element_type":
                return jnp.asarray(inputs[0]).astype(step.dtype)
            return step.primitive.bind(*broadcast_alike(*inputs), **dict(step.params))

        return self.evaluate(arguments, run)
