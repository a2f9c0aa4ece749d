"""`top_k`, and the primitive behind it.

Its order is not the sort's. Floats are ordered by their bits, as in IEEE 754's totalOrder, so -0.0
is less than 0.0, and a NaN is the greatest or the least of all by its sign.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcompact._core import checks, jax_compat, rules
from jaxcompact._core.auto_mesh.splits import Labels, along
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.plans import Call, Plan
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.types import is_reduced_or_unreduced, is_symbolic, is_true, spec_of
from jaxcompact._sorting.primitive import take_along
from jaxcompact._sorting.single_keys import is_plain

INDEX = np.dtype(np.int32)  # as in lax, even with x64
VALUES, INDICES = 0, 1  # the numbers of the results

# select(keys, k, wants values, wants indices) works on a matrix's rows. It returns the values and
# their indices, each of which may be None if it is not wanted.
SelectRows = Callable[[Array, int, bool, bool], tuple[Any, Any]]


def top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> list[Array]:
    """The `k` largest elements along an axis and their indices, like `lax.top_k`.

    The largest comes first. Unlike in `sort`, -0.0 is less than 0.0, and a NaN is the largest of
    all, or the least if its sign bit is set. On a GPU, XLA's kernel for a small `k` may pass over
    NaNs and take the zeros as equal, as it does for lax.

    Args:
        operand: an array of real numbers or booleans.
        k: how many to return. It must be static, and at most the length of the axis.
        axis: the axis to select along.
        is_stable: whether equal elements must come in the order of their indices.

    Returns:
        The values, and their indices as int32.

    Example:
        >>> values, indices = jaxcompact.top_k(jnp.array([4, 9, 2, 9]), 3)
        >>> print(values, indices)
        [9 9 4] [1 3 0]
    """
    operand = checks.check_array("top_k", "operand", operand)
    k = k if is_symbolic(k) else checks.check_static_count("top_k", "k", k)
    # Leave a scalar to lax, whose error for it is of another type than that for a bad axis.
    axis = checks.check_axis("top_k", "operand", axis, operand.ndim) if operand.ndim else -1
    return _top_k(operand, k, axis, bool(is_stable))


@functools.partial(inlined_jit, static_argnums=(1, 2, 3))
def _top_k(operand: Array, k: int, axis: int, is_stable: bool) -> list[Array]:
    usual = lambda: list(jax_compat.top_k(operand, k, axis, is_stable))
    jax.eval_shape(usual)  # This raises lax's errors.
    aval, has_prng_keys = jax.typeof(operand), jnp.issubdtype(operand.dtype, jax.dtypes.extended)
    # Leave a sharded axis to JAX, which knows how to merge the shards' results.
    if has_prng_keys or is_reduced_or_unreduced(aval) or spec_of(aval)[axis]:
        return usual()
    params = {"k": k, "axis": axis - operand.ndim, "is_stable": is_stable}
    return list(top_k_p.apply(operand, wanted=(VALUES, INDICES), **params))


@dataclasses.dataclass(frozen=True)
class TopK(Call):
    """Returns those of the values and the indices that are `wanted`."""

    keys: Array
    k: int
    axis: int  # counted from the end, so that a batch axis in front leaves it the same
    wanted: tuple[int, ...] = (VALUES, INDICES)
    is_stable: bool = True  # If not, a plan may leave equal keys in any order.

    @property
    def length(self) -> int:
        return self.keys.shape[self.axis]

    @property
    def has_plain_keys(self) -> bool:
        return is_plain(self.keys.dtype)

    def portable_plan(self) -> Plan["TopK"]:
        def run(call: TopK) -> list[Array]:
            results = jax_compat.top_k(call.keys, call.k, call.axis, call.is_stable)
            return [results[number] for number in call.wanted]

        return Plan(run, "XLA's top-k")


def by_rows(select: SelectRows, call: TopK) -> list[Array]:
    """Runs any call with plain keys as a selection from the rows of a matrix of numbers."""
    moved, is_boolean = jnp.moveaxis(call.keys, call.axis, -1), call.keys.dtype == jnp.bool_
    rows = (is_true(moved).astype(np.uint8) if is_boolean else moved).reshape(-1, call.length)
    with jax.enable_x64(True):
        values, indices = select(rows, call.k, VALUES in call.wanted, INDICES in call.wanted)
    results = [values.astype(call.keys.dtype) if n == VALUES else indices for n in call.wanted]
    return [jnp.moveaxis(y.reshape(*moved.shape[:-1], call.k), -1, call.axis) for y in results]


def _abstract_eval(
    keys: ShapedArray, *, k: int, axis: int, wanted: tuple[int, ...], **_: Any
) -> list[ShapedArray]:
    shape = list(keys.shape)
    shape[axis] = k
    values = keys.update(shape=tuple(shape))
    return [values if n == VALUES else values.update(dtype=INDEX, weak_type=False) for n in wanted]


def _label_axes(*arrays: Sequence[ShapedArray], axis: int, **_: Any) -> list[Labels]:
    return [along(axis, x.ndim) for x in itertools.chain(*arrays)]


def _with_gather(
    keys: Array, *, wanted: tuple[int, ...], **params: Any
) -> tuple[list[Array], Callable[[Array], Array]]:
    """The results, and the function that selects from another array as they do from the keys."""
    results = top_k_p.bind(keys, wanted=(VALUES, INDICES), **params)
    return [results[n] for n in wanted], lambda x: take_along(x, results[INDICES], params["axis"])


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    if VALUES not in params["wanted"] or not rules.has_tangent(tangents[0]):
        return rules.constant_jvp(top_k_p, operands, tangents, **params)
    results, gather = _with_gather(*operands, **params)
    return results, [gather(tangents[0]), *map(rules.no_tangent, results[1:])]


def _jet(operands: Sequence[Array], series: rules.Series, **params: Any) -> Any:
    results, gather = _with_gather(*operands, **params)
    return results, [
        list(map(gather, series[0])) if n == VALUES else rules.zero_terms(y, series)
        for n, y in zip(params["wanted"], results, strict=True)
    ]


top_k_p = PlannedPrimitive("top_k", _abstract_eval, TopK, _label_axes)
rules.batch_on_leading_axes(top_k_p)
rules.drop_unused_results(top_k_p, rules.narrow_wanted)
jax_compat.ad.primitive_jvps[top_k_p] = _jvp
jax_compat.register_jet(top_k_p, _jet)
