"""The primitive that holds a scan's tangents, or the transpose of those, until lowering.

The platform and the producers are known only then, and they decide two things on a CPU:

- The backward pass may be one serial pass, in place of scans and the elementwise steps around them.
- The axes are taken in their order in memory. Under vmap, JAX's elementwise operations move a batch
  axis to the front, and a CPU's scan moves it back, so that XLA cancels the two transposes. But XLA
  can't cancel them across the shifts and the products of a derivative, and would copy every array.

The operands are the scan's leaves, its results, any inits, and then the tangents or the cotangents.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core import jax_compat, rules
from jaxcompact._core.auto_mesh.devices import AutoDevices
from jaxcompact._core.checkify import keep_alive_for_checkify
from jaxcompact._core.choice import Site, choose_plan
from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir, xla
from jaxcompact._core.options import Options
from jaxcompact._core.producers import Producer, memory_order
from jaxcompact._core.rules import Narrowed, Tangents
from jaxcompact._core.types import is_on_a_mesh, is_symbolic, x64_if_needed
from jaxcompact._operators.directions import Direction, Leaves
from jaxcompact._operators.operator import Operator
from jaxcompact._scans.backward_pass import BackwardPass
from jaxcompact._scans.description import BlockScan

# A function `rule(scan, results, tangents, options)`, which returns the tangents of the results.
# The given `tangents` are keyed by their index in the scan's leaves followed by its inits.
TangentRule = Callable[[BlockScan, Leaves, Tangents, Options], Tangents]


class _Derivative(NamedTuple):
    rule: TangentRule
    operator: Operator
    direction: Direction
    has_inits: bool
    varied: tuple[int, ...]  # the leaves and inits that have tangents
    kept: tuple[int, ...]  # the leaves whose results' tangents are wanted
    options: Options
    is_transposed: bool = False

    def split(self, operands: Sequence[Any]) -> tuple[BlockScan, Sequence[Any], Sequence[Any]]:
        """The scan, its results, and the operands that the derivative is linear in."""
        count = len(self.operator.dtypes)
        primals = (3 if self.has_inits else 2) * count
        leaves, inits = operands[:count], operands[2 * count : primals]
        scan = BlockScan(self.operator, leaves, inits, self.direction, self.kept)
        return scan, operands[count : 2 * count], operands[primals:]

    def backward_pass(self, operands: Sequence[Any]) -> BackwardPass:
        scan, results, linear = self.split(operands)
        cotangents = dict(zip(self.kept, linear, strict=True))
        return BackwardPass(scan, results, cotangents, self.varied, self.push_forward)

    def push_forward(self, scan: BlockScan, results: Leaves, tangents: Tangents) -> list[Array]:
        found = self.rule(scan, results, tangents, self.options)
        return [found[k] if k in found else jnp.zeros_like(results[k]) for k in self.kept]

    def run(self, *operands: Array) -> list[Array]:
        """Binds other primitives, which every transformation supports."""
        scan, results, linear = self.split(operands)
        with x64_if_needed(*(x.dtype for x in operands)):
            if self.is_transposed:
                return self.backward_pass(operands).by_transposing()
            return self.push_forward(scan, results, dict(zip(self.varied, linear, strict=True)))

    def only_for(self, kept: Sequence[int], operands: Sequence[Any]) -> tuple["_Derivative", Any]:
        """The tangents of just the `kept` leaves, and the operands that those need.

        A leaf stands in for a result that is not needed, so that the scan needn't compute that.
        """
        scan, results, tangents = self.split(operands)
        carried, read = self.operator.leaves_carried(kept), self.operator.leaves_read(kept)
        results = [results[k] if k in carried else x for k, x in enumerate(scan.leaves)]
        pairs = zip(self.varied, tangents, strict=True)
        needed = {k: tangent for k, tangent in pairs if k % len(results) in read}
        smaller = self._replace(varied=tuple(needed), kept=tuple(kept))
        return smaller, [*scan.leaves, *results, *scan.inits, *needed.values()]


def scan_tangents(
    rule: TangentRule, scan: BlockScan, results: Leaves, tangents: Tangents, options: Options
) -> Tangents:
    """Computes `rule(scan, results, tangents, options)`, for an inclusive scan."""
    operands = [*scan.leaves, *results, *scan.inits, *tangents.values()]
    if any(is_symbolic(x.size) or x.size == 0 for x in operands) or is_on_a_mesh(*operands):
        return rule(scan, results, tangents, options)
    if not (kept := scan.operator.with_tangents(scan.kept, tangents)):
        return {}
    fields = scan.operator, scan.direction, bool(scan.inits), tuple(tangents), scan.kept, options
    derivative, operands = _Derivative(rule, *fields).only_for(kept, operands)
    found = _derivative_p.bind(*operands, derivative=derivative)
    return dict(zip(kept, map(_checked, found), strict=True))


def _checked(x: Array) -> Array:
    """checkify can't see into the primitive, but finds its NaNs in an addition, which XLA drops."""
    return keep_alive_for_checkify(x, lax.add(x, x))


def _abstract_eval(*avals: ShapedArray, derivative: _Derivative) -> list[ShapedArray]:
    scan, _, _ = derivative.split(avals)
    primals = [*scan.leaves, *scan.inits]
    wanted = derivative.varied if derivative.is_transposed else derivative.kept
    return [ShapedArray(primals[k].shape, primals[k].dtype) for k in wanted]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, derivative: _Derivative) -> Any:
    site, run = Site.of(ctx), derivative.run
    if site.platforms == ("cpu",):
        order = memory_order([Producer.of(ctx, x) for x in operands])
        order = order or tuple(range(site.types[0].ndim))
        can_loop = AutoDevices.of(ctx).number == 1  # XLA can't partition a loop.
        run = functools.partial(_run_in_order, derivative, order, site if can_loop else None)
    with x64_if_needed(*(aval.dtype for aval in site.types)):
        return mlir.lower_fun(functools.partial(jax_compat.without_dead_code, run))(ctx, *operands)


def _run_in_order(
    derivative: _Derivative, order: tuple[int, ...], site: Site | None, *operands: Array
) -> list[Array]:
    """With a `site`, it asks the backends for a backward pass's plan."""
    direction = derivative.direction._replace(axis=order.index(derivative.direction.axis))
    derivative = derivative._replace(direction=direction)
    arrays = [x.transpose(order) for x in operands]
    if derivative.is_transposed and site:
        of_types = derivative.backward_pass(list(map(jax.typeof, arrays)))
        plan = choose_plan(_derivative_p.name, of_types, site, derivative.options)
        found = plan.run(derivative.backward_pass(arrays))
    else:
        found = derivative.run(*arrays)
    return [y.transpose(np.argsort(order)) for y in found]


def _transpose(cotangents: Sequence[Any], *operands: Any, derivative: _Derivative) -> list[Any]:
    scan, results, linear = derivative.split(operands)
    primals = [*scan.leaves, *results, *scan.inits]
    if derivative.is_transposed:
        forward = derivative._replace(is_transposed=False)
        tangents = map(ad.instantiate_zeros, cotangents)
        found = _derivative_p.bind(*primals, *tangents, derivative=forward)
    elif nonzero := rules.without_zeros(cotangents):
        smaller, needed = derivative.only_for([derivative.kept[k] for k in nonzero], operands)
        backward = smaller._replace(is_transposed=True)
        gradients = _derivative_p.bind(
            *needed[: len(primals)], *nonzero.values(), derivative=backward
        )
        found = list(map(dict(zip(backward.varied, gradients, strict=True)).get, derivative.varied))
    else:
        found = [None for _ in linear]
    pairs = zip(linear, found, strict=True)
    wanted = lambda x, y: y is not None and ad.is_undefined_primal(x)
    return [*(None for _ in primals), *(_checked(y) if wanted(x, y) else None for x, y in pairs)]


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    derivative = params["derivative"]
    if derivative.is_transposed:
        varied = tuple(itertools.compress(derivative.varied, used))
        return Narrowed(indices, {"derivative": derivative._replace(varied=varied)})
    smaller, needed = derivative.only_for(list(itertools.compress(derivative.kept, used)), indices)
    return Narrowed(needed, {"derivative": smaller})


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, derivative: _Derivative) -> Any:
    run = lambda operands: derivative.run(*operands)
    return rules.results_and_tangents(run, primals, rules.without_zeros(tangents))


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, derivative: _Derivative) -> Any:
    """Keeps the primitive for a backward pass of a batch of scans, as in `vmap(grad(f))`.

    If the batch shares one scan, as in a Jacobian, inlining computes that scan's slopes only once.
    """
    batch_axis, (_, result_dims, _) = max(d for d in dims if d is not None), derivative.split(dims)
    has_batched_results = all(result_dims[k] is not None for k in derivative.kept)
    if derivative.is_transposed and has_batched_results and not is_on_a_mesh(*operands):
        axis = derivative.direction.axis
        direction = derivative.direction._replace(axis=axis + (batch_axis <= axis))
        batched = rules.batch_at(batch_axis, operands, dims)
        results = _derivative_p.bind(*batched, derivative=derivative._replace(direction=direction))
    else:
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
rules.drop_unused_results(_derivative_p, _narrow)
ad.primitive_jvps[_derivative_p] = _jvp
ad.primitive_transposes[_derivative_p] = _transpose
