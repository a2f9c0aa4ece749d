"""Unrolls an operator on small arrays, such as a matrix product, into steps on scalars.

The operator's outline is run on NumPy arrays of labels. A label says which scalar value an element
holds, and which member of the batch it belongs to. Slicing, stacking and transposing only move the
labels. Arithmetic adds a step for each distinct combination of values, and must not mix members.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.jax_compat import core
from jaxcompact._operators.operator import NamedScan, Operator
from jaxcompact._operators.outline import count_closed_over, dot_factors, outline_of
from jaxcompact._operators.precision import decides
from jaxcompact._operators.program import CHEAP, COSTLY, NotScalar, Step
from jaxcompact._operators.reader import named_operator

MOST_COMPONENTS = 64  # An element with more scalars than this (an 8 x 8 matrix) is not unrolled.
# Unrolling gives up beyond this many arguments and steps, since generating the code takes seconds.
_MOST_VALUES = 1 << 13
# `unroll` refuses an operand with more elements than this, since XLA's own loop is then efficient.
_MOST_LABELS = 1 << 16

_REDUCTIONS = {
    "reduce_sum": lax.add_p,
    "reduce_prod": lax.mul_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
}


class Unrolled(NamedTuple):
    """An operator with a leaf for each scalar in an element, and in each closed-over array."""

    operator: Operator
    batch_rank: int  # how many leading axes index the elements, counting the scanned axis
    components: tuple[int, ...]  # the scalars per element, for each leaf and closed-over array

    def scalars_of(
        self, leaves: Sequence[Array], closed_over: Sequence[Array]
    ) -> list[list[Array]]:
        """For each array, the operator's leaves that it consists of."""
        shared = (x.reshape((1,) * self.batch_rank + x.shape) for x in closed_over)
        flat = (x.reshape(*x.shape[: self.batch_rank], -1) for x in (*leaves, *shared))
        return [[lax.index_in_dim(x, k, -1, False) for k in range(x.shape[-1])] for x in flat]

    def on_arrays(
        self, closed_over: Sequence[Array], left: Sequence[Array], right: Sequence[Array]
    ) -> list[Array]:
        """Applies the operator to arrays, whose batch may have any shape and any sharding."""
        sides = ([*itertools.chain(*self.scalars_of(xs, closed_over))] for xs in (left, right))
        results = iter(self.operator.by_steps(*sides))
        return [
            jnp.stack(list(itertools.islice(results, count)), -1).reshape(x.shape)
            for x, count in zip(right, self.components, strict=False)
        ]


@functools.lru_cache(maxsize=64)
def unroll(body: core.Jaxpr, axis: int) -> Unrolled | str:
    """Unrolls an array scan's operator, with as many batch axes as it allows, or says why not."""
    avals: list[Any] = [var.aval for var in body.invars]
    count = count_closed_over(body)
    closed_over, leaves = avals[:count], avals[count + len(body.outvars) :]
    if any(not 0 < aval.size <= _MOST_LABELS for aval in avals):
        return "one position of its batch is empty, or too wide to unroll"
    for batch_rank in range(min(leaf.ndim for leaf in leaves), axis, -1):
        try:
            return _Unroller(leaves, closed_over, batch_rank).run(outline_of(body))
        except NotScalar as obstacle:
            reason = str(obstacle)
    return reason


class _Unroller:
    """A label is `member * _MOST_VALUES + value`. Member 0 marks a value that the batch shares."""

    def __init__(self, leaves: Sequence[Any], closed_over: Sequence[Any], batch_rank: int) -> None:
        self._leaves, self._closed_over, self._batch_rank = leaves, closed_over, batch_rank
        self._components = (
            *(math.prod(leaf.shape[batch_rank:]) for leaf in leaves),
            *(aval.size for aval in closed_over),
        )
        if max(self._components) > MOST_COMPONENTS:
            raise NotScalar(f"an element has over {MOST_COMPONENTS} numbers")
        pairs = zip([*leaves, *closed_over], self._components, strict=True)
        self._dtypes = [aval.dtype for aval, components in pairs for _ in range(components)]
        self._values: dict[Step, int] = {}
        self._reordered: set[int] = set()  # float reductions, whose terms XLA may order differently

    def run(self, outline: Operator) -> Unrolled:
        count, leaf_count = len(self._dtypes), len(self._leaves)
        left, right = self._arguments(0), self._arguments(count)
        self._constants = right[leaf_count:]
        results = outline.evaluate([*left[:leaf_count], *right[:leaf_count]], self._step)
        values = [v for pair in zip(results, right, strict=False) for v in self._scalars(*pair)]
        values += range(count + len(values), 2 * count)  # Closed-over scalars pass through.
        operator = Operator(tuple(self._dtypes) * 2, tuple(self._values), tuple(values))
        used = operator.values_behind(values)
        decisions = (k for k in used if k >= 2 * count and decides(operator.numbered_steps[k]))
        if self._reordered & operator.values_behind(decisions):
            raise NotScalar("it decides on a sum, whose rounding depends on the order of its terms")
        return Unrolled(operator.restricted_to(range(count)), self._batch_rank, self._components)

    def _arguments(self, first_value: int) -> list[np.ndarray]:
        batches = [leaf.shape[: self._batch_rank] for leaf in self._leaves]
        if len({batch for batch in batches if math.prod(batch) > 1}) > 1:
            raise NotScalar("its leaves differ in their batch axes")
        batches += [() for _ in self._closed_over]
        arrays, labels = [*self._leaves, *self._closed_over], []
        for aval, batch, components in zip(arrays, batches, self._components, strict=True):
            members = np.arange(math.prod(batch))[:, None] + (math.prod(batch) > 1)
            values = np.arange(first_value, first_value + components)
            labels.append((members * _MOST_VALUES + values).reshape(aval.shape))
            first_value += components
        return labels

    def _scalars(self, result: np.ndarray, leaf: np.ndarray) -> list[int]:
        """The values in an element of a result, which must be the same for every member."""
        rows = math.prod(leaf.shape[: self._batch_rank])
        members, values = np.divmod(result.reshape(rows, -1), _MOST_VALUES)
        own = leaf.reshape(rows, -1) // _MOST_VALUES
        if (values != values[0]).any() or ((members != 0) & (members != own)).any():
            raise NotScalar("it moves numbers between the members of its batch")
        return values[0].tolist()

    def _step(self, step: Step, inputs: list[np.ndarray]) -> np.ndarray:
        name, params = step.name, dict(step.params)
        if any(x.size == 0 for x in inputs) or 0 in params.get("shape", ()):
            raise NotScalar("it computes an empty array")
        if name == "constant":
            return np.array(self._add(step))
        if name == "closed_over":
            return self._constants[params["place"]]
        if name in _MOVES:
            return _MOVES[name](*inputs, **params)
        if name == "iota":
            indices = np.indices(params["shape"])[params["dimension"]]
            constants = np.arange(indices.max() + 1).astype(step.dtype)
            numbers = [self._add(Step(step.dtype, constant=k.tobytes())) for k in constants]
            return np.array(numbers)[indices]
        if name in _REDUCTIONS:
            binary = _binary_step(step.dtype, _REDUCTIONS[name])
            return self._reduce(binary, inputs[0], params["axes"])
        if name == "dot_general":
            return self._dot(step.dtype, inputs[0], inputs[1], params["dimension_numbers"])
        if name in ("add_any", "convert_element_type"):  # Drop params that don't affect values.
            primitive = lax.add_p if name == "add_any" else step.primitive
            return self._elementwise(Step(step.dtype, primitive), inputs)
        if name in CHEAP | COSTLY and params.get("out_dtype") is None:
            return self._elementwise(step, inputs)
        raise NotScalar(f"it uses '{name}', which can't be unrolled")

    def _add(self, step: Step) -> int:
        value = self._values.setdefault(step, 2 * len(self._dtypes) + len(self._values))
        if value >= _MOST_VALUES:
            raise NotScalar(f"it has over {_MOST_VALUES} scalar steps")
        return value

    def _elementwise(self, step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
        members, values = np.divmod(np.stack(np.broadcast_arrays(*inputs)), _MOST_VALUES)
        member, bounds = members.max(0), (_MOST_VALUES,) * len(inputs)
        if len(inputs) > 3 or ((members != 0) & (members != member)).any():
            raise NotScalar(f"its '{step.name}' mixes the members of its batch, or many operands")
        distinct, inverse = np.unique(np.ravel_multi_index(values, bounds), return_inverse=True)
        combinations = np.transpose(np.unravel_index(distinct, bounds)).tolist()
        added = [self._add(dataclasses.replace(step, inputs=tuple(k))) for k in combinations]
        return member * _MOST_VALUES + np.array(added)[inverse].reshape(member.shape)

    def _reduce(self, step: Step, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        terms = np.moveaxis(x, axes, range(len(axes)))
        terms = terms.reshape(-1, *terms.shape[len(axes) :])
        result = functools.reduce(lambda *pair: self._elementwise(step, pair), terms)
        if step.rounds:
            self._reordered.update(np.ravel(result % _MOST_VALUES).tolist())
        return np.asarray(result)

    def _dot(self, dtype: np.dtype, a: np.ndarray, b: np.ndarray, dimensions: Any) -> np.ndarray:
        dtypes = [*self._dtypes * 2, *(step.dtype for step in self._values)]
        if any(dtypes[x.flat[0] % _MOST_VALUES] != dtype for x in (a, b)):
            raise NotScalar("it multiplies matrices into another dtype")
        factors, ((summed, _), _) = dot_factors(np, a, b, dimensions), dimensions
        products = self._elementwise(_binary_step(dtype, lax.mul_p), factors)
        return self._reduce(Step(dtype, lax.add_p), products, range(len(summed)))


def _binary_step(dtype: np.dtype, primitive: core.Primitive) -> Step:
    """A step for `primitive`. `mul`'s JVP needs version-dependent parameters, so copy JAX's."""
    (product,) = named_operator(NamedScan.CUMPROD, np.dtype(np.float32)).steps
    return Step(dtype, primitive, params=product.params if primitive is lax.mul_p else ())


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([lengths.get(k, 1) for k in range(len(shape))]), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, fill: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        offsets = np.arange(-low, (x.shape[axis] - 1) * (interior + 1) + 1 + high)
        indices, between = np.divmod(offsets, interior + 1)
        is_own = (between == 0) & (indices >= 0) & (indices < x.shape[axis])
        is_own = np.expand_dims(is_own, tuple(range(1, x.ndim - axis)))
        x = np.where(is_own, x.take(indices, axis, mode="clip"), fill)
    return x


# For each primitive that only moves elements, the NumPy function that moves the labels alike.
_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "pad": _pad,
    "pvary": lambda *xs, result=0, **_: xs[result],
    "reshard": lambda x, **_: x,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis, result: np.split(x, np.cumsum(sizes), axis)[result],
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis, result: x.take(result, axis),
}
