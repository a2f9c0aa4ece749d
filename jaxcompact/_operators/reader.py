"""Reads a user's function, traced on arrays, as a program on scalars.

It tracks axes through the function, to check that only corresponding elements are combined. The
leaves are aligned from their first axis on, so that (T,) and (T, 1) both match (T, D). Each axis
of a closed-over array is matched to a leaf axis by the operations that combine the two.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcompact._core.jax_compat import ShapedArray, Tracer, called_jaxpr, core, jaxpr_of
from jaxcompact._core.types import NO_MESH, with_positions
from jaxcompact._operators.directions import Combine
from jaxcompact._operators.operator import NamedScan, Operator, with_resets
from jaxcompact._operators.program import CHEAP, COSTLY, NotScalar, Program, Step

PLAIN_CALLS = ("jit", "closed_call")
CALLS = (*PLAIN_CALLS, "custom_jvp_call", "custom_vjp_call")
OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call", "stop_gradient")
_UNCHANGING = ("pvary", "copy", "stop_gradient")
_BY_ONLY_STEP = {
    "add": NamedScan.CUMSUM,
    "mul": NamedScan.CUMPROD,
    "max": NamedScan.CUMMAX,
    "min": NamedScan.CUMMIN,
}
RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_MISALIGNED = "it combines elements along different axes"


@dataclasses.dataclass(eq=False)
class Axis:
    """An axis along which a value varies."""

    place: int | None = None  # the index of the matching leaf axis, once that is known
    same_as: "Axis | None" = None

    @property
    def root(self) -> "Axis":
        return self.same_as.root if self.same_as else self


Axes = Sequence[Axis | None]  # one entry per axis of a value: None if it is constant along the axis


def axes_of_leaf(shape: Sequence[int]) -> Axes:
    return [None if length == 1 else Axis(place) for place, length in enumerate(shape)]


def meet(operands: Sequence[Axes]) -> Axes:
    """The axes of an elementwise result. Operands have one rank, or are scalars."""
    return [_identify(axes) for axes in zip(*filter(len, operands), strict=True)]


def _identify(axes: Axes) -> Axis | None:
    roots = list(dict.fromkeys(axis.root for axis in axes if axis))
    places = {root.place for root in roots} - {None}
    if len(places) > 1:
        raise NotScalar(_MISALIGNED)
    for other in roots[1:]:
        other.same_as = roots[0]
    if places:
        roots[0].place = places.pop()
    return roots[0] if roots else None


def after_reshape(eqn: Any, axes: Axes) -> Axes:
    """The axes of the result of one of `RESHAPES`. It may only broadcast or change unit axes."""
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if eqn.primitive.name == "broadcast_in_dim":
        moved = dict(zip(eqn.params["broadcast_dimensions"], axes, strict=True))
        return [moved.get(k) for k in range(len(after))]
    lengths = lambda shape: [length for length in shape if length != 1]
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if transposes or lengths(before) != lengths(after):
        raise NotScalar(_MISALIGNED)
    in_order = (axis for axis, length in zip(axes, before, strict=True) if length != 1)
    return [None if length == 1 else next(in_order) for length in after]


def aligned_shape(shape: Sequence[int], axes: Axes, ndim: int) -> tuple[int, ...]:
    """A constant's shape at rank `ndim`, with each axis at the index of the matching leaf axis."""
    lengths = {axis.root.place: n for axis, n in zip(axes, shape, strict=True) if axis}
    places = [place for place in lengths if place is not None]
    if len(places) != sum(axis is not None for axis in axes) or places != sorted(places):
        raise NotScalar(_MISALIGNED)
    return tuple(lengths.get(place, 1) for place in range(ndim))


class Reading(NamedTuple):
    """A traced function as an operator. What it closes over becomes extra, pass-through leaves."""

    operator: Operator
    # The closed-over values that became leaves, each with its shape aligned to the leaves' axes.
    constants: list[tuple[Any, tuple[int, ...]]]
    own_derivatives: frozenset[str]  # the primitives in the function that have a custom derivative


def trace_combine(combine: Combine, leaves: Sequence[Any], positions: int, axis: int) -> Any:
    """The jaxpr of `combine`, for operands like `leaves` but of length `positions` along `axis`."""
    types = [with_positions(jax.typeof(x), positions, axis) for x in leaves]
    # Wrap `combine` in a new lambda, since a cached trace would miss a change in its closure.
    return jax.make_jaxpr(lambda left, right: combine(left, right))(types, types)


def read_operator(
    traced: Any, axis: int = 0, named: NamedScan | None = None, inlines_arrays: bool = True
) -> Reading | str:
    """The operator that `traced` applies to each element, or the reason why it isn't scalar."""
    reader = _Reader(inlines_arrays=inlines_arrays)
    ndim = max(var.aval.ndim for var in jaxpr_of(traced).invars)
    try:
        program = reader.program(traced)
        constants = [
            (value, aligned_shape(np.shape(value), axes, ndim)) for value, axes in reader.constants
        ]
    except NotScalar as reason:
        return str(reason)
    if any(shape[axis] != 1 for _, shape in constants):
        return "it closes over an array that varies along the scanned axis"
    # The program's arguments are the left leaves, the right leaves and the constants. Each constant
    # becomes a leaf, so insert an unused left argument for it after the left leaves.
    count, extra = len(program.results), len(constants)
    renumber = lambda k: k if k < count else k + extra
    pass_through_leaves = range(2 * count, 2 * count + extra)
    operator = Operator(
        program.arguments[count:] * 2,
        tuple(step.with_inputs(renumber) for step in program.steps),
        tuple(map(renumber, (*program.results, *pass_through_leaves))),
        named,
    )
    operator = operator.restricted_to(range(count + extra))
    return Reading(operator, constants, frozenset(() if named else reader.own_derivatives))


def read_on_scalars(
    combine: Combine, dtypes: Sequence[np.dtype], named: NamedScan | None = None
) -> Reading | str:
    leaves = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    with jax.sharding.use_abstract_mesh(NO_MESH):  # The steps are the same on any mesh.
        return read_operator(jax.make_jaxpr(combine)(leaves, leaves), named=named)


def operator_from(
    combine: Combine, dtypes: Sequence[np.dtype], named: NamedScan | None = None
) -> Operator:
    """Reads one of the package's own functions, which is known to be elementwise."""
    reading = read_on_scalars(combine, dtypes, named)
    assert isinstance(reading, Reading), reading
    return reading.operator


@functools.cache
def named_operator(named: NamedScan, dtype: np.dtype) -> Operator:
    return operator_from(named.values, [dtype] * (2 if named.is_recurrence else 1), named)


def recognised(operator: Operator) -> Operator:
    """The equivalent named operator, such as `cumprod`'s for `a * b`, or else `operator`."""
    if operator.only_step in _BY_ONLY_STEP and operator.dtypes[0].kind != "b":
        return named_operator(_BY_ONLY_STEP[operator.only_step], operator.dtypes[0])
    return operator


@functools.lru_cache(maxsize=256)
def operator_with_resets(operator: Operator) -> Operator:
    """`with_resets` as an `Operator`. Its steps are never differentiated, so need no `isolate`."""
    segmented = with_resets(operator.by_steps, isolate=lambda flags, leaves: leaves)
    combine = functools.partial(operator.keeping_broadcasts, segmented)
    steps = operator_from(combine, [*operator.dtypes, np.dtype(bool)], operator.named)
    return dataclasses.replace(steps, has_resets=True)


def read_predicate(traced: Any) -> tuple[Program, list[Any]] | None:
    """The predicate as a program on one element and scalars, with those scalars; or else None.

    Even its constants become arguments, so that a new threshold needs no new compilation.
    """
    reader = _Reader(inlines_numbers=False)
    try:
        program = reader.program(traced)
    except NotScalar:
        return None
    scalars = [value for value, _ in reader.constants]
    return (program, scalars) if all(scalar.size == 1 for scalar in scalars) else None


class _Value(NamedTuple):
    """An argument, or a step's result. It gets its number once all the arguments are known."""

    is_argument: bool
    place: int  # the index among the arguments, or among the steps
    axes: Axes


@dataclasses.dataclass
class _Reader:
    """Inlines a jaxpr into steps. A constant that it doesn't inline becomes a further argument."""

    inlines_numbers: bool = True
    # Whether a closed-over jax.Array of one element becomes a constant step, as Python numbers do.
    inlines_arrays: bool = True
    constants: list[tuple[Any, Axes]] = dataclasses.field(default_factory=list)
    arguments: list[np.dtype] = dataclasses.field(default_factory=list)
    steps: list[tuple[Step, Sequence[_Value]]] = dataclasses.field(default_factory=list)
    own_derivatives: set[str] = dataclasses.field(default_factory=set)

    def program(self, traced: Any) -> Program:
        avals = [var.aval for var in jaxpr_of(traced).invars]
        if not all(isinstance(aval.dtype, np.dtype) for aval in avals):
            raise NotScalar("a leaf is no array of numbers")
        leaves = [self._add_argument(a.dtype, axes_of_leaf(a.shape)) for a in avals]
        results = self._read(jaxpr_of(traced), traced.consts, leaves)
        for result, aval in zip(results, traced.out_avals, strict=True):
            meet([result.axes, axes_of_leaf(aval.shape)])
        steps = [dataclasses.replace(s, inputs=self._numbers(inputs)) for s, inputs in self.steps]
        return Program(tuple(self.arguments), tuple(steps), self._numbers(results))

    def _numbers(self, values: Sequence[_Value]) -> tuple[int, ...]:
        first_step = len(self.arguments)
        return tuple(v.place if v.is_argument else first_step + v.place for v in values)

    def _read(
        self, jaxpr: core.Jaxpr, consts: Sequence[Any], inputs: Sequence[_Value]
    ) -> list[_Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self._constant(const, var.aval)

        def value_of(var: Any) -> _Value:
            if isinstance(var, core.Literal):
                return self._constant(var.val, var.aval)
            return values[var]

        for eqn in jaxpr.eqns:
            outs = self._equation(eqn, list(map(value_of, eqn.invars)))
            values.update(zip(eqn.outvars, outs, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _equation(self, eqn: Any, inputs: list[_Value]) -> list[_Value]:
        # JAX's derivative rules add by a primitive of their own.
        primitive = lax.add_p if eqn.primitive.name == "add_any" else eqn.primitive
        name = primitive.name
        if name in OWN_DERIVATIVE:
            self.own_derivatives.add(name)
        if name in CALLS:
            inner = called_jaxpr(eqn)
            outs = self._read(jaxpr_of(inner), inner.consts, inputs)
            if name == "custom_jvp_call" and not all(self._reads_all(out, inputs) for out in outs):
                # The JVP rule may read an input that the steps ignore. Record that under its own
                # name, so that `read_function` falls back to an operator on arrays.
                self.own_derivatives.add("surrogate custom_jvp")
            return outs
        if name in _UNCHANGING:
            return inputs[: len(eqn.outvars)]
        if name in RESHAPES:
            return [inputs[0]._replace(axes=after_reshape(eqn, inputs[0].axes))]
        if name not in CHEAP | COSTLY or eqn.params.get("out_dtype") is not None:
            raise NotScalar(f"it uses '{name}', which is not known to be elementwise")
        params = {} if name == "convert_element_type" else eqn.params
        dtype, axes = (eqn.outvars[0].aval.dtype, meet([value.axes for value in inputs]))
        to_float = name == "convert_element_type" and jnp.issubdtype(dtype, jnp.floating)
        if to_float and (constant := self._real_constant(inputs[0])) is not None:
            # JAX casts Python numbers to the operand's dtype. Fold a constant's cast now, or it
            # would count as a narrowing step, which XLA and a kernel may round differently.
            with np.errstate(over="ignore"):
                step = Step(dtype, constant=constant.astype(dtype).tobytes())
            return [self._add_step(step, [], axes)]
        step = Step(dtype, primitive, params=tuple(params.items()))
        return [self._add_step(step, inputs, axes)]

    def _reads_all(self, value: _Value, inputs: Sequence[_Value]) -> bool:
        seen, waiting = set(), [value]
        while waiting:
            is_argument, place, _ = waiting.pop()
            if (is_argument, place) not in seen:
                seen.add((is_argument, place))
                waiting += [] if is_argument else self.steps[place][1]
        return all((x.is_argument, x.place) in seen for x in inputs)

    def _constant(self, value: Any, aval: Any) -> _Value:
        if not (isinstance(aval, ShapedArray) and isinstance(aval.dtype, np.dtype)):
            raise NotScalar("it closes over something that is no array of numbers")
        axes = [None if length == 1 else Axis() for length in aval.shape]
        left_out = Tracer if self.inlines_arrays else jax.Array
        if self.inlines_numbers and aval.size == 1 and not isinstance(value, left_out):
            bits = np.asarray(jax.device_get(value)).astype(aval.dtype).tobytes()
            return self._add_step(Step(aval.dtype, constant=bits), [], axes)
        array = value if isinstance(value, jax.Array) else np.array(value, aval.dtype)
        self.constants.append((array, axes))
        return self._add_argument(aval.dtype, axes)

    def _real_constant(self, value: _Value) -> np.ndarray | None:
        if value.is_argument:
            return None
        step, _ = self.steps[value.place]
        return step.value if step.name == "constant" and step.dtype.kind != "c" else None

    def _add_step(self, step: Step, inputs: Sequence[_Value], axes: Axes) -> _Value:
        self.steps.append((step, inputs))
        return _Value(is_argument=False, place=len(self.steps) - 1, axes=axes)

    def _add_argument(self, dtype: np.dtype, axes: Axes) -> _Value:
        self.arguments.append(dtype)
        return _Value(is_argument=True, place=len(self.arguments) - 1, axes=axes)
