"""Scans along a sharded axis: scan each shard, scan the shards' totals, and apply the carries.

A shard's own products may overflow or underflow where the whole scan's don't. So for `cumprod` and
`linear_recurrence` each shard's total has a separate exponent, as in `WideRange`, and each shard is
then scanned again, starting from its carry.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import (
    at_full_length,
    choose,
    length_along,
    sharded_like,
    where_flagged,
    zeroed,
)
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.rules import has_tangent
from jaxcompact._core.shards import Exchange, OwnShard, Shards
from jaxcompact._core.trace_cache import call_jitted
from jaxcompact._core.types import ceil_div, full_position, is_symbolic
from jaxcompact._operators.directions import (
    Direction,
    at_position,
    first_position,
    previous,
    shifted_in,
)
from jaxcompact._operators.operator import NamedScan, Operator
from jaxcompact._operators.reader import named_operator, operator_with_resets
from jaxcompact._operators.wide_range import WideRange, from_real_parts, real_parts
from jaxcompact._scans.array_scan import array_scan_p
from jaxcompact._scans.block_scan import SumCounts, block_scan_p
from jaxcompact._scans.description import BlockScan, scan_by_tree, scan_widened
from jaxcompact._scans.read_function import ArrayOperator
from jaxcompact._scans.unsharded import scan_unsharded

_PIECES = 16  # A product of this many mantissas can't overflow, even if they are complex.


def scan_across_shards(
    shards: Shards,
    operator: Operator | ArrayOperator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
    direction: Direction,
) -> list[Array]:
    """Scans under jit, since only jit can shard a replicated leaf without knowing the devices."""
    if isinstance(operator, Operator):
        return _scan_scalars(shards, direction, operator, leaves, inits)
    return call_jitted(functools.partial(_scan, shards, direction, operator), leaves, inits)


@functools.partial(jax.jit, static_argnames=("shards", "direction", "operator"))
def _scan_scalars(
    shards: Shards,
    direction: Direction,
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    with shards.on_mesh():
        # The decays of the other recurrence, which only derivatives use, are at most 1.
        is_unbounded = operator.is_product and operator.named is not NamedScan.CUT_RECURRENCE
        scan = functools.partial(scan_products if is_unbounded else _scan, shards, direction)
        return scan_widened(scan, operator, leaves, inits)


def _scan(
    shards: Shards,
    direction: Direction,
    operator: Operator | ArrayOperator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    """Vmaps over the shards, so the operator sees the leaves' own rank and an unsharded axis."""
    axis = direction.axis
    leaves = at_full_length(leaves, axis)
    if leaves[0].shape[axis] == 0:
        return list(leaves)
    inclusive = direction._replace(exclusive=False)
    first_shard = _first_shard(shards, direction)

    def scan_shard(shard: list[Array]) -> list[Array]:
        return scan_unsharded(operator, shard, [], inclusive)

    def total(scanned: Array) -> Array:
        last = 0 if direction.reverse else scanned.shape[axis + 1] - 1
        return _gathered(shards, lax.index_in_dim(scanned, last, axis + 1), axis)

    def apply(carry: list[Array], shard: list[Array]) -> list[Array]:
        spread = [jnp.repeat(x, shard[0].shape[axis], axis) for x in carry]
        results = operator.combine(spread, shard)
        return shifted_in(results, carry, direction) if direction.exclusive else results

    def but_for_the_first(arrays: list[Array]) -> list[Array]:
        """The first shard has no carry, so it gets a stand-in that passes no derivative."""
        is_linear = isinstance(operator, Operator) and operator.linear_leaf is not None
        stand_in = jnp.zeros_like if is_linear else lax.stop_gradient
        return [shards.pick(first_shard, stand_in(x), x) for x in arrays]

    with shards.on_mesh():
        local = jax.vmap(scan_shard)([shards.cut(x, axis) for x in leaves])
        find_carries = _add_in_turn if _is_float_sum(operator) else _scan_totals
        carries = find_carries(shards, direction, operator, list(map(total, local)), inits)
        if inits:
            applied = jax.vmap(apply)(carries, local)
        else:
            applied = jax.vmap(apply)(but_for_the_first(carries), but_for_the_first(local))
            applied = [shards.pick(first_shard, x, y) for x, y in zip(local, applied, strict=True)]
        return [shards.join(x, axis) for x in applied]


def _first_shard(shards: Shards, direction: Direction) -> int:
    return shards.count - 1 if direction.reverse else 0


def _gathered(shards: Shards, totals: Array, axis: int) -> Array:
    """From one position for each shard, a replicated array that has them all along `axis`."""
    return shards.gather(shards.join(totals, axis), axis)


def _dealt(shards: Shards, carries: Array, axis: int) -> Array:
    """The inverse of `_gathered`."""
    return shards.deal(jnp.moveaxis(jnp.expand_dims(carries, axis + 1), axis, 0))


def _scan_totals(
    shards: Shards,
    direction: Direction,
    operator: Operator | ArrayOperator,
    totals: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    """Each shard's carry. Without inits, the first shard's is only a stand-in."""
    scanned = scan_unsharded(operator, totals, inits, direction._replace(exclusive=bool(inits)))
    carries = scanned if inits else previous(scanned, direction)
    return [_dealt(shards, x, direction.axis) for x in carries]


def _is_float_sum(operator: Operator | ArrayOperator) -> bool:
    is_sum = isinstance(operator, Operator) and operator.linear_leaf == 0
    return is_sum and jnp.issubdtype(operator.dtypes[0], jnp.floating)  # type: ignore[union-attr]


def _add_in_turn(
    shards: Shards,
    direction: Direction,
    operator: Operator | ArrayOperator,
    totals: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    """`_scan_totals`, rounded after each shard, so a carry is exactly the result before it.

    A more accurate carry could lie below that result, and a sum of weights would then decrease.
    """
    axis, reverse, _ = direction
    order = list(range(shards.count))[:: -1 if reverse else 1]
    total_of = lambda k: [shards.copies(lax.index_in_dim(x, k, axis)) for x in totals]
    carries = list(map(shards.copies, inits)) if inits else total_of(order.pop(0))
    numbers = shards.numbers()
    for k in order[:-1]:
        is_later = numbers < k if reverse else numbers > k
        carries = where_flagged(is_later, operator.combine(carries, total_of(k)), carries)
    return carries


def scan_products(
    shards: Shards,
    direction: Direction,
    operator: Operator,
    leaves: Sequence[Array],
    inits: Sequence[Array],
) -> list[Array]:
    """Only the products of `cumprod` or the states of a recurrence are scanned."""
    axis, scanned = direction.axis, int(operator.is_recurrence)
    leaves = [shards.spread(x, axis) for x in at_full_length(leaves, axis)]
    if leaves[0].shape[axis] == 0:
        return leaves
    start = inits[scanned] if inits else full_position(leaves[scanned], 1 - scanned, axis)
    if operator.is_recurrence and not inits:  # Nothing comes before the first decay, even a NaN.
        decays, inner = shards.cut(leaves[0], axis), direction._replace(axis=axis + 1)
        (cleared,) = zeroed(first_position([decays], inner).flags, [decays])
        leaves[0] = shards.join(shards.pick(_first_shard(shards, direction), cleared, decays), axis)
    inclusive = direction._replace(exclusive=False)
    both = _from_start(shards, inclusive, operator, current_options.value, leaves, start)
    return [both[direction.exclusive] if k == scanned else x for k, x in enumerate(leaves)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def _from_start(
    shards: Shards,
    direction: Direction,
    operator: Operator,
    options: Options,
    leaves: Sequence[Array],
    start: Array,
) -> tuple[Array, Array]:
    """The result at each position, and the one before it."""
    axis, scanned, wide = direction.axis, int(operator.is_recurrence), WideRange(operator)

    def as_inits(state: Array, like: Sequence[Array]) -> list[Array]:
        others = (full_position(x, k < scanned, axis) for k, x in enumerate(like))
        return [state if k == scanned else x for k, x in enumerate(others)]

    def go_on(shard: list[Array], carry: Array) -> list[Array]:
        results = scan_unsharded(operator, shard, as_inits(carry, shard), direction)[scanned]
        return [results, *shifted_in([results], [carry], direction)]

    with shards.on_mesh(), current_options(options):
        cut = [shards.cut(x, axis) for x in leaves]
        totals = jax.vmap(functools.partial(_total, operator, direction))(cut)
        totals = [_gathered(shards, x, axis) for x in totals]
        first = wide.lift(real_parts(as_inits(start, leaves)))
        exclusive = direction._replace(exclusive=True)
        before = scan_by_tree(wide.transposable_combine, totals, first, exclusive)
        carries = from_real_parts(wide.lower(before), operator.dtypes)[scanned]
        results, befores = jax.vmap(go_on)(cut, _dealt(shards, carries, axis))
        return shards.join(results, axis), shards.join(befores, axis)


def _jvp(
    shards: Shards,
    direction: Direction,
    operator: Operator,
    options: Options,
    primals: Sequence[Any],
    tangents: Sequence[Any],
) -> Any:
    """As on one device, the tangent is a recurrence with the same factors."""
    (leaves, start), (d_leaves, d_start) = primals, tangents
    results, before = _from_start(shards, direction, operator, options, leaves, start)
    recurrence, flags = named_operator(NamedScan.RECURRENCE, results.dtype), []
    with shards.on_mesh():
        by_factor, terms = before, []
        if operator.has_resets:
            recurrence, flags = operator_with_resets(recurrence), leaves[-1:]
            at_reset = np.asarray(not operator.is_recurrence, results.dtype)
            by_factor = choose(flags[0], at_reset, before)
        if has_tangent(d_leaves[0]):
            terms.append(d_leaves[0] * by_factor)
        if operator.is_recurrence and has_tangent(d_leaves[1]):
            terms.append(d_leaves[1])
        drive = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(results)
        d_start = d_start if has_tangent(d_start) else jnp.zeros_like(start)
        linear = [leaves[0], sharded_like(drive, results), *flags], d_start
    return (results, before), _from_start(
        shards, direction, recurrence, options.for_derivatives(), *linear
    )


_from_start.defjvp(_jvp, symbolic_zeros=True)


def _total(operator: Operator, direction: Direction, shard: list[Array]) -> list[Array]:
    """One shard's elements combined, as a lifted element."""
    wide, factor = WideRange(operator), _product(shard[0], direction)
    if len(shard) == 1:
        return factor
    back = direction._replace(reverse=not direction.reverse)
    ends = at_position(scan_unsharded(operator, shard, [], direction), 0, back)
    if operator.is_recurrence:
        return [*factor, *real_parts(ends[1:])]
    restarted = functools.partial(choose, ends[-1])
    return [*map(restarted, wide.split(real_parts(ends[:1])), factor), ends[-1]]


def _product(x: Array, direction: Direction) -> list[Array]:
    """The exponent and the mantissa's parts of the product along the axis."""
    axis, wide = direction.axis, WideRange(named_operator(NamedScan.CUMPROD, x.dtype))
    if is_symbolic(x.shape[axis]):
        scanned = scan_by_tree(wide.combine, wide.split(real_parts([x])), [], Direction(axis))
        return at_position(scanned, 0, Direction(axis, reverse=True))

    # XLA fuses a split of each piece. It would store a split of the whole, so only the small
    # arrays that follow take that, which is quicker to compile.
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
    """At most `_PIECES` slices of one length. The last is padded with ones."""
    length = ceil_div(x.shape[axis], _PIECES)
    *whole, last = jnp.split(x, list(range(length, x.shape[axis], length)), axis)
    widths = [(0, (length - last.shape[axis]) * (k == axis), 0) for k in range(x.ndim)]
    return [*whole, lax.pad(last, np.ones((), x.dtype), widths)]


def _plan_exchange(call: BlockScan | SumCounts, shards: int) -> Exchange | None:
    """XLA pads uneven shards at the end, where a reverse scan starts. Only a sum ignores zeros."""
    if isinstance(call, SumCounts):
        return None
    is_padded = length_along(call.leaves, call.direction.axis) % shards != 0
    if is_padded and call.direction.reverse and not call.operator.is_sum:
        return None
    return _scan_own_shard


def _scan_own_shard(shard: OwnShard, call: BlockScan) -> list[Array]:
    operator = call.operator if call.is_scalar else ArrayOperator(call.by_step, call.why_not_scalar)
    scan = _scan_scalars if call.is_scalar else _scan
    return call.only_kept(scan(shard, call.direction, operator, call.leaves, call.inits))


block_scan_p.plan_exchange = array_scan_p.plan_exchange = _plan_exchange
