"""Scans along a sharded axis: scan each shard, scan the shards' totals, and apply the carries.

A shard's own products may overflow or underflow where the whole scan's don't. So for `cumprod` and
`linear_recurrence` each shard's total has a separate exponent, as in `WideRange`, and each shard is
then scanned again, starting from its carry.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core import broadcasts
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.rules import has_tangent
from jaxcompact._core.shards import Exchange, OwnShard, Shards
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._core.types import ceil_div, full_position, is_symbolic
from jaxcompact._operators import directions
from jaxcompact._operators.directions import Combine, Direction, Leaves
from jaxcompact._operators.operator import NamedScan, Operator
from jaxcompact._operators.reader import named_operator, operator_with_resets
from jaxcompact._operators.wide_range import WideRange, from_real_parts, real_parts
from jaxcompact._scans.array_scan import array_scan_p
from jaxcompact._scans.block_scan import SumCounts, block_scan_p
from jaxcompact._scans.description import BlockScan, scan_by_tree, scan_widened
from jaxcompact._scans.read_function import ArrayOperator
from jaxcompact._scans.unsharded import scan_unsharded

# `_product` multiplies at most this many mantissas before it splits off the exponent again. Their
# parts are below 4, so a product of 16 can't overflow, even if it is complex.
_PIECES = 16


def scan_across_shards(
    shards: Shards,
    operator: Operator | ArrayOperator,
    leaves: Leaves,
    inits: Leaves,
    direction: Direction,
) -> list[Array]:
    """Scans under jit, since only jit can shard a replicated leaf without knowing the devices."""
    along = _ShardedAxis(shards, direction)
    if isinstance(operator, Operator):
        return _scan_scalars(along, operator, leaves, inits)
    return call_jitted(functools.partial(_scan, along, operator), leaves, inits)


class _ShardedAxis(NamedTuple):
    """The scanned axis: how it is sharded, and in which direction it is scanned."""

    shards: Shards
    direction: Direction

    def in_first_shard(self, own: Array, others: Array) -> Array:
        """Selects `own` in the shard where the scan starts, and `others` in the rest."""
        return self.shards.pick(self.shards.count - 1 if self.direction.reverse else 0, own, others)

    def gather(self, totals: Array) -> Array:
        """From one position for each shard, a replicated array that has them all along the axis."""
        axis = self.direction.axis
        return self.shards.gather(self.shards.join(totals, axis), axis)

    def deal(self, carries: Array) -> Array:
        """The inverse of `gather`."""
        axis = self.direction.axis
        return self.shards.deal(jnp.moveaxis(jnp.expand_dims(carries, axis + 1), axis, 0))


@functools.partial(jax.jit, static_argnames=("along", "operator"))
def _scan_scalars(
    along: _ShardedAxis, operator: Operator, leaves: Leaves, inits: Leaves
) -> list[Array]:
    with along.shards.on_mesh():
        # Products may overflow, so they need the separate exponents of `_scan_products`. The
        # exception is CUT_RECURRENCE, which only derivatives use: its decays are at most 1.
        is_unbounded = operator.is_product and operator.named is not NamedScan.CUT_RECURRENCE
        scan = functools.partial(_scan_products if is_unbounded else _scan, along)
        return scan_widened(scan, operator, leaves, inits)


def _scan(
    along: _ShardedAxis, operator: Operator | ArrayOperator, leaves: Leaves, inits: Leaves
) -> list[Array]:
    """Vmaps over the shards, so the operator sees the leaves' own rank and an unsharded axis."""
    (shards, direction), axis = along, along.direction.axis
    leaves = broadcasts.at_full_length(leaves, axis)
    if leaves[0].shape[axis] == 0:
        return list(leaves)
    linear_leaf = operator.linear_leaf if isinstance(operator, Operator) else None

    def scan_shard(shard: list[Array]) -> list[Array]:
        return scan_unsharded(operator, shard, [], direction._replace(exclusive=False))

    def apply(carry: list[Array], shard: list[Array]) -> list[Array]:
        spread = [jnp.repeat(x, shard[0].shape[axis], axis) for x in carry]
        results = operator.combine(spread, shard)
        return directions.shifted_in(results, carry, direction) if direction.exclusive else results

    def but_for_the_first(arrays: list[Array]) -> list[Array]:
        """The first shard has no carry, so it gets a stand-in that passes no derivative."""
        stand_in = lax.stop_gradient if linear_leaf is None else jnp.zeros_like
        return [along.in_first_shard(stand_in(x), x) for x in arrays]

    with shards.on_mesh():
        local = jax.vmap(scan_shard)([shards.cut(x, axis) for x in leaves])
        last = 0 if direction.reverse else local[0].shape[axis + 1] - 1
        totals = [along.gather(lax.index_in_dim(x, last, axis + 1)) for x in local]
        if linear_leaf == 0 and jnp.issubdtype(totals[0].dtype, jnp.floating):
            carries = _add_in_turn(along, operator.combine, totals, inits)
        else:  # Without inits, the first shard's carry is a placeholder that no result uses.
            of_totals = direction._replace(exclusive=bool(inits))
            ends = scan_unsharded(operator, totals, inits, of_totals)
            carries = list(map(along.deal, ends if inits else directions.previous(ends, direction)))
        if inits:
            applied = jax.vmap(apply)(carries, local)
        else:
            applied = jax.vmap(apply)(but_for_the_first(carries), but_for_the_first(local))
            applied = list(map(along.in_first_shard, local, applied))
        return [shards.join(x, axis) for x in applied]


def _add_in_turn(along: _ShardedAxis, add: Combine, totals: Leaves, inits: Leaves) -> list[Array]:
    """A float sum's carries, rounded after each shard, so each is exactly the result before it.

    A more accurate carry could lie below that result, and a sum of weights would then decrease.
    """
    shards, (axis, reverse, _) = along
    order = list(range(shards.count))[:: -1 if reverse else 1]
    total_of = lambda k: [shards.copies(lax.index_in_dim(x, k, axis)) for x in totals]
    carries = list(map(shards.copies, inits)) if inits else total_of(order.pop(0))
    numbers = shards.numbers()
    for k in order[:-1]:
        is_later = numbers < k if reverse else numbers > k
        carries = broadcasts.where_flagged(is_later, add(carries, total_of(k)), carries)
    return carries


def _scan_products(
    along: _ShardedAxis, operator: Operator, leaves: Leaves, inits: Leaves
) -> list[Array]:
    """Scans `cumprod`'s products or a recurrence's states. Other leaves are returned unscanned."""
    shards, direction = along
    axis, scanned = direction.axis, int(operator.is_recurrence)
    leaves = [shards.spread(x, axis) for x in broadcasts.at_full_length(leaves, axis)]
    if leaves[0].shape[axis] == 0:
        return leaves
    start = inits[scanned] if inits else full_position(leaves[scanned], 1 - scanned, axis)
    # Without an init, the first decay multiplies a state of 0. Zero that decay, as it may be NaN.
    if operator.is_recurrence and not inits:
        decays, inner = shards.cut(leaves[0], axis), direction._replace(axis=axis + 1)
        (cleared,) = broadcasts.zeroed(directions.is_first([decays], inner), [decays])
        leaves[0] = shards.join(along.in_first_shard(cleared, decays), axis)
    inclusive = _ShardedAxis(shards, direction._replace(exclusive=False))
    both = _from_start(inclusive, operator, current_options.value, leaves, start)
    return [both[direction.exclusive] if k == scanned else x for k, x in enumerate(leaves)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _from_start(
    along: _ShardedAxis, operator: Operator, options: Options, leaves: Leaves, start: Array
) -> tuple[Array, Array]:
    """The inclusive and the exclusive scan of a product or a recurrence, from the state `start`."""
    shards, direction = along
    axis, scanned, wide = direction.axis, int(operator.is_recurrence), WideRange(operator)

    def as_inits(state: Array, like: Leaves) -> list[Array]:
        others = (full_position(x, k < scanned, axis) for k, x in enumerate(like))
        return [state if k == scanned else x for k, x in enumerate(others)]

    def scan_shard(shard: list[Array], carry: Array) -> list[Array]:
        results = scan_unsharded(operator, shard, as_inits(carry, shard), direction)[scanned]
        return [results, *directions.shifted_in([results], [carry], direction)]

    with shards.on_mesh(), current_options(options):
        cut = [shards.cut(x, axis) for x in leaves]
        totals = jax.vmap(functools.partial(_total, operator, direction))(cut)
        totals = list(map(along.gather, totals))
        first = wide.lift(real_parts(as_inits(start, leaves)))
        exclusive = direction._replace(exclusive=True)
        before = scan_by_tree(wide.transposable_combine, totals, first, exclusive)
        carries = from_real_parts(wide.lower(before), operator.dtypes)[scanned]
        results, befores = jax.vmap(scan_shard)(cut, along.deal(carries))
        return shards.join(results, axis), shards.join(befores, axis)


def _jvp(
    along: _ShardedAxis, operator: Operator, options: Options, primals: Any, tangents: Any
) -> Any:
    """As on one device, the tangent is a recurrence with the same factors."""
    (leaves, start), (d_leaves, d_start) = primals, tangents
    results, before = _from_start(along, operator, options, leaves, start)
    recurrence, flags = named_operator(NamedScan.RECURRENCE, results.dtype), []
    with along.shards.on_mesh():
        by_factor, terms = before, []
        if operator.has_resets:
            recurrence, flags = operator_with_resets(recurrence), leaves[-1:]
            at_reset = np.asarray(not operator.is_recurrence, results.dtype)
            by_factor = broadcasts.choose(flags[0], at_reset, before)
        if has_tangent(d_leaves[0]):
            terms.append(d_leaves[0] * by_factor)
        if operator.is_recurrence and has_tangent(d_leaves[1]):
            terms.append(d_leaves[1])
        drive = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(results)
        d_start = d_start if has_tangent(d_start) else jnp.zeros_like(start)
        linear = [leaves[0], broadcasts.sharded_like(drive, results), *flags], d_start
    return (results, before), _from_start(along, recurrence, options.for_derivatives(), *linear)


_from_start.defjvp(_jvp, symbolic_zeros=True)


def _total(operator: Operator, direction: Direction, shard: list[Array]) -> list[Array]:
    """One shard's elements combined, with a separate exponent as in `WideRange.lift`."""
    wide, factor = WideRange(operator), _product(shard[0], direction)
    if len(shard) == 1:
        return factor
    scanned = scan_unsharded(operator, shard, [], direction)
    ends = directions.at_position(scanned, 0, direction.opposite)
    if operator.is_recurrence:
        return [*factor, *real_parts(ends[1:])]
    restarted = functools.partial(broadcasts.choose, ends[-1])
    return [*map(restarted, wide.split(real_parts(ends[:1])), factor), ends[-1]]


def _product(x: Array, direction: Direction) -> list[Array]:
    """The exponent and the mantissa's parts of the product along the axis."""
    axis, wide = direction.axis, WideRange(named_operator(NamedScan.CUMPROD, x.dtype))
    if is_symbolic(x.shape[axis]):
        scanned = scan_by_tree(wide.combine, wide.split(real_parts([x])), [], Direction(axis))
        return directions.at_position(scanned, 0, Direction(axis, reverse=True))

    # Cut `x` into pieces before splitting off the exponents, so that XLA fuses each split into the
    # product instead of storing it. The loop below has small arrays, and splits them uncut, which
    # compiles faster.
    pieces = [wide.split(real_parts([piece])) for piece in _in_pieces(x, axis)]
    exponent = functools.reduce(jnp.add, (piece[0] for piece in pieces))
    x = functools.reduce(jnp.multiply, (from_real_parts(p[1:], [x.dtype])[0] for p in pieces))
    window = [_PIECES if k == axis else 1 for k in range(x.ndim)]

    def reduce_windows(y: Array, identity: int, combine: Any) -> Array:
        return lax.reduce_window(y, y.dtype.type(identity), combine, window, window, "SAME")

    while True:
        carried, *mantissa = wide.split(real_parts([x]))
        exponent = wide.add_exponents(exponent, carried)
        if x.shape[axis] == 1:
            return [exponent, *mantissa]
        x = reduce_windows(from_real_parts(mantissa, [x.dtype])[0], 1, lax.mul)
        exponent = reduce_windows(exponent, 0, lax.add)


def _in_pieces(x: Array, axis: int) -> list[Array]:
    """Splits `x` along `axis` into at most `_PIECES` equal pieces. The last is padded with ones."""
    length = ceil_div(x.shape[axis], _PIECES)
    *whole, last = jnp.split(x, list(range(length, x.shape[axis], length)), axis)
    return [*whole, directions.pad_the_end(last, length - last.shape[axis], Direction(axis), 1)]


def _plan_exchange(call: BlockScan | SumCounts, shards: int) -> Exchange | None:
    """The scan across shards for XLA's partitioning callback, or None to gather the axis."""
    if isinstance(call, SumCounts):
        return None
    # XLA pads uneven shards with zeros at the end, where a reverse scan starts. Those zeros would
    # change the results of any reverse scan but a sum, so gather the axis instead.
    is_padded = broadcasts.length_along(call.leaves, call.direction.axis) % shards != 0
    if is_padded and call.direction.reverse and not call.operator.is_sum:
        return None
    return _scan_own_shard


def _scan_own_shard(shard: OwnShard, call: BlockScan) -> list[Array]:
    operator = call.operator if call.is_scalar else ArrayOperator(call.by_body, call.why_not_scalar)
    scan = _scan_scalars if call.is_scalar else _scan
    along = _ShardedAxis(shard, call.direction)
    return call.only_kept(scan(along, operator, call.leaves, call.inits))


block_scan_p.plan_exchange = array_scan_p.plan_exchange = _plan_exchange
