"""Computes a scan's tangent, or the transpose of that, with the axes in their order in memory.

Under vmap, JAX's elementwise operations move a batch axis to the front, and a CPU's scan moves it
back, so that XLA cancels the two transposes. But XLA can't cancel them across the shifts and the
products of a derivative, and would copy every array. So this primitive holds a whole derivative
until lowering, when the order in memory is known. vmap, jvp and jet inline it.

A vector kernel that also shifts the decays and writes their gradient was tried. It was no faster
than XLA's steps around the scan, and slower in a gated layer, where XLA fuses them with the gate's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcompact._core import jax_compat, rules
from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir, xla
from jaxcompact._core.producers import Producer, memory_order
from jaxcompact._core.types import is_on_a_mesh, is_symbolic, x64_if_needed

# A hashable function (arrays, tangents, scanned axis), which is linear in the tangents. All the
# arrays have one rank, and the result has the type of the first.
Tangent = Callable[[Sequence[Array], Sequence[Array], int], Array]


class _Derivative(NamedTuple):
    tangent: Tangent
    axis: int
    arrays: int  # how many of the operands come before the tangents, or before the cotangent
    tangent_types: tuple[jax.ShapeDtypeStruct, ...]
    is_transposed: bool = False

    def run(self, *operands: Array, order: Sequence[int] | None = None) -> list[Array]:
        order = order or range(operands[0].ndim)
        reorder = lambda arrays: [x.transpose(order) for x in arrays]

        def forwards(*tangents: Array) -> list[Array]:
            arrays, axis = reorder(operands[: self.arrays]), order.index(self.axis)
            return [self.tangent(arrays, reorder(tangents), axis).transpose(np.argsort(order))]

        with x64_if_needed(*(x.dtype for x in operands)):
            if self.is_transposed:
                return list(jax.linear_transpose(forwards, *self.tangent_types)([operands[-1]]))
            return forwards(*operands[self.arrays :])


def tangent_in_memory_order(
    tangent: Tangent, arrays: Sequence[Array], tangents: Sequence[Array], axis: int
) -> Array:
    """`tangent(arrays, tangents, axis)`."""
    if arrays[0].ndim == 1 or is_symbolic(arrays[0].size) or is_on_a_mesh(*arrays, *tangents):
        return tangent(arrays, tangents, axis)
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tangents)
    derivative = _Derivative(tangent, axis, len(arrays), types)
    (found,) = _derivative_p.bind(*arrays, *map(_checked, tangents), derivative=derivative)
    return _checked(found)


def _checked(x: Array) -> Array:
    """checkify can't see into the primitive, but finds NaNs in this empty pad, which XLA drops."""
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * x.ndim)


def _abstract_eval(*avals: ShapedArray, derivative: _Derivative) -> list[ShapedArray]:
    types = derivative.tangent_types if derivative.is_transposed else avals[:1]
    return [ShapedArray(x.shape, x.dtype) for x in types]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, derivative: _Derivative) -> Any:
    is_on_a_cpu = list(ctx.module_context.platforms) == ["cpu"]
    order = memory_order([Producer.of(ctx, x) for x in operands]) if is_on_a_cpu else None
    return mlir.lower_fun(functools.partial(derivative.run, order=order))(ctx, *operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, derivative: _Derivative) -> list[Any]:
    arrays, linear = operands[: derivative.arrays], operands[derivative.arrays :]
    opposite = derivative._replace(is_transposed=not derivative.is_transposed)
    found = _derivative_p.bind(*arrays, *map(ad.instantiate_zeros, cotangents), derivative=opposite)
    pairs = zip(linear, found, strict=True)
    return [*(None for _ in arrays), *(y if ad.is_undefined_primal(x) else None for x, y in pairs)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, derivative: _Derivative) -> Any:
    run = lambda operands: derivative.run(*operands)
    return rules.results_and_tangents(run, primals, rules.without_zeros(tangents))


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, derivative: _Derivative) -> Any:
    batch_axis = max(dim for dim in dims if dim is not None)
    results = jax.vmap(derivative.run, tuple(dims), batch_axis)(*operands)
    return results, [batch_axis] * len(results)


def _jet(primals: Sequence[Array], series: rules.Series, *, derivative: _Derivative) -> Any:
    return jax_compat.jet_of(derivative.run, primals, series)


_derivative_p = core.Primitive("jaxcompact_scan_derivative")
_derivative_p.multiple_results = True
_derivative_p.def_impl(functools.partial(xla.apply_primitive, _derivative_p))
_derivative_p.def_abstract_eval(_abstract_eval)
jax_compat.register_uncached_lowering(_derivative_p, _lower)
jax_compat.register_batching(_derivative_p, _batch)
jax_compat.register_jet(_derivative_p, _jet)
ad.primitive_jvps[_derivative_p] = _jvp
ad.primitive_transposes[_derivative_p] = _transpose
